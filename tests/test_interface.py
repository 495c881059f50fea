"""What a file shows to its consumers: names, outputs, metadata, sizes, opsets and layouts."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportkit
from exportkit import InputError, LowerError
from exportkit_onnx import OnnxOptions, opsets
from support import SUFFIX, Net, assert_same, convnet, jit, mlp, natively, rows, sequences

NEWEST = next(filter(opsets.runs, range(onnx.defs.onnx_opset_version(), 0, -1)))


def three_parts():
    return Net(lambda s, x: {"scores": s.a(x), "extra": [s.b(x), x.sum(1)]})


def ports(path):
    graph = onnx.load(path).graph
    return [
        {port.name: [dim.dim_value or dim.dim_param for dim in port.type.tensor_type.shape.dim] for port in side}
        for side in (graph.input, graph.output)
    ]


def test_names_in_order_or_by_their_current_ones():
    model, (x,) = three_parts(), *rows(3)
    artifact = exportkit.export(model, x, input_names=["rows"], output_names={"scores": "the scores"})
    inputs, outputs = ports(artifact.path)
    assert inputs == {"rows": ["batch", 6]} and next(iter(outputs)) == "the scores" and len(outputs) == 3
    assert_same(exportkit.load(artifact.path)(x), model(x))


def test_names_may_be_those_of_weights_or_swap_places():
    model, (x,) = Net(lambda s, x, y: (s.a(x) - y, x)), *rows(3)
    names = {"input_names": ["input_1", "input_0"], "output_names": ["a.weight", "a.bias"]}
    artifact = exportkit.export(model, (x, x * 2), **names)
    assert_same(natively(artifact.path)(x, -x), model(x, -x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_names": "images"}, "must be a list"),
        ({"input_names": ["a", "b"]}, "has 2 names, and the file has 1"),
        ({"output_names": {"score": "s"}}, "scores"),
        ({"input_names": ["x"], "output_names": ["x"]}, "would be named 'x'"),
        ({"output_names": [""]}, "is no name"),
        ({"metadata": {"classes": 3}}, "text only"),
        ({"outputs": ["extra.2"]}, "the model returns scores"),
        ({"outputs": lambda result: result["boxes"]}, "KeyError"),
    ],
)
def test_bad_interface_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        exportkit.export(three_parts(), *rows(2), **settings)


@pytest.mark.parametrize("outputs", [lambda result: result["scores"], "scores"])
def test_file_keeps_only_the_chosen_outputs(backend, outputs):
    model, (x,) = three_parts(), *rows(5)
    artifact = exportkit.export(model, *rows(2), outputs=outputs, backend=backend)
    assert_same(natively(artifact.path)(x), model.a(x))
    assert exportkit.verify(artifact.path, model, outputs=outputs).status == "passed"
    if backend == "onnx":
        assert not any(weight.name.startswith("b.") for weight in onnx.load(artifact.path).graph.initializer)


def test_metadata_is_in_the_manifest_and_the_file(backend, tmp_path):
    metadata = {"names": 'chat,"Hund",猫\n', "stride": "32"}
    artifact = exportkit.export(mlp(), *rows(2), metadata=metadata, backend=backend)
    path = artifact.save(tmp_path / f"renamed{SUFFIX[backend]}").path
    assert exportkit.load(path).manifest.metadata == metadata
    if backend == "onnx":
        found = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    else:
        files = {"metadata.json": ""}
        (jit.load(path, _extra_files=files) if backend == "torchscript" else torch.export.load(path, extra_files=files))
        found = json.loads(files["metadata.json"])
    assert found.items() >= metadata.items()


def test_static_file_has_no_arithmetic_on_sizes():
    model = Net(lambda s, x: s.a(x).reshape(len(x), -1) / x.shape[1] if len(x) > 1 else x)
    artifact = exportkit.export(model, examples=sequences((2, 5)), dynamic_shapes="static")
    assert [list(side.values()) for side in ports(artifact.path)] == [[[2, 5, 6]], [[2, 30]]]
    assert not {node.op_type for node in onnx.load(artifact.path).graph.node} & {"Shape", "Gather", "If", "Expand"}
    with pytest.raises(InputError):
        artifact(torch.randn(3, 5, 6))
    with pytest.raises(InputError, match="examples differ in dim 0"):
        exportkit.export(model, examples=sequences((2, 5), (3, 5)), dynamic_shapes="static")


def test_outputs_declare_the_sizes_that_all_variants_share():
    artifact = exportkit.export(Net(lambda s, x: s.a(x) if len(x) > 4 else s.b(x)), examples=rows(2, 7))
    assert list(ports(artifact.path)[1].values()) == [["batch", 6]]


def test_numpy_in_gives_numpy_out(backend):
    model, x = three_parts(), np.random.default_rng(0).normal(size=(6, 4)).astype("float32").T[::-1]
    x.flags.writeable = False
    got = exportkit.export(model, *rows(2), backend=backend)(x)
    assert isinstance(got["extra"][1], np.ndarray)
    np.testing.assert_allclose(got["scores"], model.a(torch.tensor(x.copy())).detach(), atol=1e-5)


@pytest.mark.parametrize("opset", range(13, NEWEST + 1))
def test_each_opset(opset):
    layer = nn.TransformerEncoderLayer(6, 2, 8, activation="gelu", batch_first=True)
    model = Net(lambda s, x: (F.hardswish(s.layer(x)).tril().amax(1), x.norm(dim=-1).mean(0)), layer=layer)
    artifact = exportkit.export(model, examples=sequences((2, 3), (3, 5)), options=OnnxOptions(opset=opset))
    file, (x,) = onnx.load(artifact.path), *sequences((4, 9))
    onnx.checker.check_model(file, full_check=True)
    assert [(part.domain, part.version) for part in file.opset_import] == [("", opset)]
    assert file.ir_version == onnx.helper.find_min_ir_version_for(file.opset_import)
    assert_same(natively(artifact.path)(x), model(x))


def test_operator_that_an_opset_lacks_is_named():
    model = Net(lambda s, x, grid: F.grid_sample(x, grid, align_corners=False))
    example = torch.randn(2, 1, 4, 4), torch.rand(2, 3, 3, 2)
    with pytest.raises(LowerError, match=r"(?s)grid_sampl.*opset 16"):
        exportkit.export(model, example, options=OnnxOptions(opset=15))
    assert exportkit.export(model, example, options=OnnxOptions(opset=16)).report.status == "passed"
    for opset in (12, 99, "17"):
        with pytest.raises(InputError, match="choose from 13 to"):
            OnnxOptions(opset=opset)


def triton_config(folder):
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2

    return text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())


@pytest.mark.parametrize(
    ("name", "server", "file"),
    [
        ("onnx", "onnxruntime", "model.onnx"),
        ("torchscript", "pytorch", "model.pt"),
        ("openvino", "openvino", "model.xml"),
    ],
)
def test_triton_repository(name, server, file, tmp_path):
    model, x, folder = convnet(), torch.randn(2, 3, 8, 8), tmp_path / "repository" / 'blü "ten'
    exportkit.export(model, x, backend=name, input_names=["images"]).save(folder, "triton")
    config = triton_config(folder)
    assert (config.name, config.backend, config.max_batch_size) == (folder.name, server, 256)
    assert (config.input[0].name.removesuffix("__0"), config.input[0].dims, config.output[0].dims) == (
        "images",
        [3, 8, 8],
        [3],
    )
    for path in (folder, folder / "1" / file):
        assert_same(exportkit.load(path)(x), model(x))


def test_triton_never_joins_requests_whose_rows_depend_on_each_other(tmp_path):
    exportkit.export(Net(lambda s, x: s.a(x - x.mean(0))), *rows(3)).save(tmp_path / "m", layout="triton")
    config = triton_config(tmp_path / "m")
    assert config.max_batch_size == 0 and config.input[0].dims == [-1, 6]


def test_layout_replaces_its_own_files_but_no_edited_one(tmp_path):
    for width in (3, 4):
        artifact = exportkit.export(mlp(outputs=width), *rows(2)).save(tmp_path / "m", layout="triton")
    assert triton_config(tmp_path / "m").output[0].dims == [4]
    (config := tmp_path / "m" / "config.pbtxt").write_text(edited := config.read_text() + "dynamic_batching {}")
    artifact.save(artifact.path)
    with pytest.raises(exportkit.ArtifactError, match="was edited"):
        exportkit.export(mlp(), *rows(2)).save(tmp_path / "m", layout="triton")
    assert config.read_text() == edited and exportkit.load(artifact.path)(torch.randn(1, 6)).shape == (1, 4)


def test_triton_folder_that_would_serve_another_file_is_refused(tmp_path):
    artifact = exportkit.export(mlp(), *rows(2)).save(tmp_path, layout="triton")
    with pytest.raises(exportkit.ArtifactError, match="would serve"):
        exportkit.export(mlp(), *rows(2), backend="torchscript").save(tmp_path, layout="triton")
    (tmp_path / "2").mkdir()
    with pytest.raises(exportkit.ArtifactError, match="would serve"):
        artifact.save(tmp_path, layout="triton")


def test_huggingface_layout(tmp_path):
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    exportkit.export(transformers.BertForSequenceClassification(config).eval()).save(tmp_path, layout="huggingface")
    inputs, outputs = ports(tmp_path / "model.onnx")
    assert {"input_ids", "attention_mask"} <= inputs.keys() and list(outputs) == ["logits"]
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == ["BertForSequenceClassification"]
    with pytest.raises(InputError, match="needs the model's configuration"):
        exportkit.export(mlp(), *rows(2)).save(tmp_path / "other", layout="huggingface")
    with pytest.raises(InputError, match="no place for a pt2 file"):
        exportkit.export(mlp(), *rows(2), backend="pt2").save(tmp_path / "other", layout="triton")
