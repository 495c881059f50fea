import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportkit
from support import Net, assert_same, check, mlp, natively, python, rows, sequences

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Reading:
    value: torch.Tensor
    offset: torch.Tensor | None = None


class Keywords(nn.Module):
    def forward(self, x, mask=None, *, scale=1.0, flip=False):
        return {"sum": x * scale + (0 if mask is None else mask), "none": None, "rows": x.shape[0], "tag": "fixed"}


def test_nested_structures_on_both_sides():
    model = Net(lambda s, d, r: {"a": [s.a(d["u"]), Point(d["v"][0], None)], "b": Reading(r.value * 2, d["v"][1])})
    call = lambda n: ({"u": torch.randn(n, 6), "v": [torch.randn(n), torch.randn(n, 2)]}, Reading(torch.randn(n, 3)))
    for artifact in check(model, [call(2)], [call(1), call(5)]):
        result = artifact(*call(3))
        assert type(result["b"]) is Reading and type(result["a"][1]) is Point and result["a"][1].y is None


def test_keywords_constants_and_numbers(backend):
    x, mask = torch.randn(4, 3), torch.randn(4, 3)
    artifact = exportkit.export(Keywords(), x[:2], {"scale": 2.0, "mask": mask[:2]}, backend=backend)
    result = artifact(x, mask, scale=2.0, flip=False)
    assert_same(result["sum"], x * 2 + mask)
    assert (result["none"], result["rows"], result["tag"]) == (None, 4, "fixed")
    assert [port.name for port in artifact.manifest.methods["forward"].signature.inputs] == ["x", "mask"]
    for kwargs, message in [
        ({"mask": mask, "scale": 3.0}, "`scale` was fixed to 2.0"),
        ({"mask": mask, "scale": 2.0, "flip": True}, "`flip` was not part of the export"),
        ({"mask": None, "scale": 2.0}, "`mask` must be a tensor"),
        ({"mask": mask.double(), "scale": 2.0}, "takes mask: float32"),
        ({"scale": 2.0}, "exported with the arguments"),
    ]:
        with pytest.raises(exportkit.InputError, match=message):
            artifact(x, **kwargs)


def test_list_length_is_fixed():
    artifact = exportkit.export(Net(lambda s, xs: sum(xs)), ([torch.ones(2), torch.ones(2)],))
    with pytest.raises(exportkit.InputError, match="2 items"):
        artifact([torch.ones(2)] * 3)


def test_unknown_class_comes_back_as_a_record(tmp_path):
    exportkit.export(Net(lambda s, x: Reading(x + 1)), torch.ones(2), path=tmp_path / "m.onnx")
    code = "import sys, torch, exportkit; r = exportkit.load(sys.argv[1])(torch.ones(1))\n"
    code += "print(r.value, r['offset'], 'test_calls' in sys.modules)"
    assert python(code, tmp_path / "m.onnx").strip() == "tensor([2.]) None False"


def test_same_tensor_given_twice():
    x = torch.randn(2, 6)
    check(Net(lambda s, a, b: a - 2 * b), [(x, x)], [(torch.randn(3, 6), torch.randn(3, 6))])


def test_outputs_never_alias_weights_or_inputs():
    for artifact in check(Net(lambda s, x: (x, s.a.bias, x)), rows(2), rows(3)):
        x = torch.zeros(2, 6)
        first = artifact(x)
        before = first[1].clone()
        for tensor in first:
            tensor.fill_(7)
        assert not x.any() and torch.equal(artifact(x)[1], before)


def test_batch_one_example_gives_a_free_batch():
    model = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    check(model, sequences((1, 4)), sequences((1, 4), (5, 4)))


def test_input_of_size_one_beside_a_batch_broadcasts():
    check(
        Net(lambda s, x, b: x + b), [(torch.randn(2, 6), torch.randn(1, 6))], [(torch.randn(5, 6), torch.randn(1, 6))]
    )


def test_token_length_is_free_and_bounded(backend):
    model = Net(
        lambda s, ids: s.words(ids) + s.places[: ids.shape[1]], words=nn.Embedding(20, 4), places=torch.randn(12, 4)
    )
    tokens = lambda *size: (torch.randint(20, size),)
    (artifact,) = check(model, [tokens(2, 5)], [tokens(1, 1), tokens(3, 12)], backends=[backend])
    assert "sequence <= 12" in artifact.report.shapes[0]
    with pytest.raises(exportkit.InputError, match="sequence <= 12"):
        artifact(*tokens(2, 13))


def test_dynamic_shapes_are_enforced_by_the_bare_file(backend):
    n = Dim("n", min=3, max=9)
    pair = lambda a, b: (torch.randn(2, a), torch.randn(2, b))
    model = Net(lambda s, a, b: (a.sum(1), b.sum(1)))
    (artifact,) = check(
        model, [pair(4, 8)], [pair(3, 6), pair(9, 18)], backends=[backend], dynamic_shapes=({1: n}, {1: 2 * n})
    )
    for wrong in (pair(2, 4), pair(10, 20), pair(4, 9), (torch.randn(3, 4), torch.randn(3, 8))):
        with pytest.raises(Exception, match=r"valid only for|invalid dimensions|Expected input"):
            natively(artifact.path)(*wrong)


def test_dim_that_was_asked_for_cannot_silently_become_constant():
    with pytest.raises(exportkit.CaptureError, match=r"Dim 1 of `input` must be free, but the model fixes it to 6"):
        exportkit.export(mlp(), torch.randn(2, 6), dynamic_shapes={"input": {1: Dim.DYNAMIC}})


def test_default_dim_that_the_model_fixes_is_guarded(backend):
    artifact = exportkit.export(
        Net(lambda s, x: x * [1, 2, 3, 4, 5, 6][x.shape[0]]), torch.randn(2, 6), backend=backend
    )
    assert any("fixed by the code at test_calls.py" in note for note in artifact.report.changed)
    with pytest.raises(Exception, match=r"valid only for|invalid dimensions|Expected input"):
        natively(artifact.path)(torch.randn(3, 6))


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = mlp(6, 2), mlp(2, 6)

    def encode(self, x):
        return self.down(x)

    def decode(self, z, gain):
        return self.up(z) * gain


def test_methods(backend, tmp_path):
    coder = Coder()
    methods = {"encode": rows(2), "decode": [exportkit.Call(torch.randn(2, 2), gain=2)]}
    exported = exportkit.export(nn.DataParallel(coder), methods=methods, backend=backend)
    path = tmp_path / f"coder{exported.path.suffix}"
    exported.save(path)
    artifact, x = exportkit.load(path), torch.randn(5, 6)
    assert_same(artifact.decode(artifact.encode(x), 2), coder.decode(coder.encode(x), 2))
    natives = {file.name for file in tmp_path.glob(f"*{path.suffix}")}
    assert natives == ({"coder.pt"} if backend == "torchscript" else {f"coder.{m}{path.suffix}" for m in methods})
    with pytest.raises(exportkit.InputError, match="encode, decode"):
        artifact(x)


def test_bound_method_and_exported_program(backend):
    coder, x = Coder(), torch.randn(5, 6)
    assert_same(exportkit.export(coder.encode, x[:2], backend=backend)(x), coder.encode(x))
    program = torch.export.export(coder.down, (x[:2],), dynamic_shapes=({0: Dim("batch")},))
    assert_same(exportkit.export(program, backend=backend)(x), coder.encode(x))


def test_capture_gives_a_standard_exported_program():
    model, x = mlp(), torch.randn(5, 6)
    program = exportkit.capture(nn.DataParallel(model), x[:2]).exported_program()
    assert set(program.state_dict) == set(model.state_dict())
    assert_same(program.run_decompositions().module()(x), model(x))


def test_declared_inputs():
    import timm

    lightning = Net(lambda s, x: s.a(x))
    lightning.example_input_array = torch.randn(2, 6)
    for model, x in [
        (lightning, torch.randn(3, 6)),
        (timm.create_model("test_resnet").eval(), torch.randn(1, 3, 160, 160)),
    ]:
        assert_same(exportkit.export(model)(x), model(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"needs an example(.|\n)*exportkit.export\(model, \(input,\)\)"),
        ({"args": torch.randn(2, 5)}, "model itself fails on the example"),
        ({"args": (torch.ones(2, 6),) * 2}, "does not fit forward"),
        ({"args": torch.ones(2, 6), "examples": rows(2)}, "not both"),
        ({"examples": []}, "non-empty"),
        ({"examples": [torch.ones(2, 6), torch.ones(6)]}, "2 dims in example 1"),
        ({"args": torch.ones(2, 6).numpy()}, "ndarray"),
        ({"args": torch.ones(2, 6), "backend": "onxx"}, "did you mean 'onnx'"),
        ({"args": torch.ones(2, 6), "precision": "fp4"}, "not available"),
        ({"args": torch.ones(2, 6), "options": {}}, "OnnxOptions"),
        ({"args": torch.ones(2, 6), "verify": "yes"}, "verify must be"),
        ({"args": torch.ones(2, 6), "dynamic_shapes": {"inpt": {0: Dim.AUTO}}}, "did you mean 'input'"),
        ({"args": torch.ones(2, 6), "dynamic_shapes": ({4: Dim.AUTO},)}, "names dim 4"),
        ({"methods": {"forwrd": rows(2)}}, "did you mean 'forward'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(exportkit.InputError, match=message):
        exportkit.export(mlp(), **arguments)


def test_bad_models():
    with pytest.raises(exportkit.InputError, match="load_weights"):
        exportkit.export(mlp().state_dict(), torch.ones(2, 6))
    with pytest.raises(exportkit.PrepareError, match="no values yet: weight"):
        exportkit.export(nn.LazyLinear(2), torch.ones(2, 6))
    nested = []
    nested.append(nested)
    with pytest.raises(exportkit.InputError, match="contains itself"):
        exportkit.export(mlp(), (nested,))


def test_errors_are_short_and_torch_is_silent(capfd, recwarn):
    with pytest.raises(exportkit.CaptureError) as caught:
        exportkit.export(Net(lambda s, x: x * [1, 2][x.argmax()]), torch.randn(2))
    assert (
        len(str(caught.value).splitlines()) == 3
        and "test_calls.py" in caught.value.where
        and "argmax" in caught.value.where
    )
    assert capfd.readouterr() == ("", "") and not recwarn.list
