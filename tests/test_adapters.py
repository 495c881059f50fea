"""Each hook of an adapter, through a library of our own and through the real ones."""

import subprocess
import sys
import types
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch import nn

import exportkit
from exportkit.extension.registry import installed_adapters
from exportkit.plugin import Adapter, Call, WrapperKind
from exportkit.tools import model_specs
from support import Net, assert_same, mlp, python, rows


class Timed(nn.Module):
    def __init__(self, timed):
        super().__init__()
        self.timed = timed

    def forward(self, *args):
        return self.timed(*args)


class Memory:
    def __init__(self, rows):
        self.rows = rows


class OwnAdapter(Adapter):
    prefix = "own"
    wrapper_kinds = (WrapperKind(__name__, "Timed", "timed"),)

    def build(self, name, init, pretrained):
        return nn.Linear(int(name), **init)

    def normalize_call(self, model, method, call):
        return Call(*(torch.tensor(arg) if isinstance(arg, list) else arg for arg in call.args))

    def dim_roles(self, model, path, tensor):
        return {1: "past"} if path.endswith(".rows") else {}

    def can_rebuild(self, cls):
        return cls is Memory

    def components(self, holder):
        return {"parts[0]": holder.parts[0]} if hasattr(holder, "parts") else None


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setitem(installed_adapters(), "own", metadata.EntryPoint("own", f"{__name__}:OwnAdapter", ""))
    monkeypatch.setitem(sys.modules, "own", types.ModuleType("own"))


def test_name_wrapper_and_call(own):
    model = Timed(model_specs.build(model_specs.parse("own:2"), {"out_features": 3}, pretrained=True))
    artifact = exportkit.export(model, ([[1.0, 2.0], [3.0, 4.0]],))
    assert artifact.report.erased == ["Timed at the root"]
    assert_same(artifact(torch.ones(5, 2)), model(torch.ones(5, 2)))
    exportkit.load_weights(model, nn.Linear(2, 3).state_dict())


def test_cache_grows_from_nothing_and_comes_back_as_itself(own):
    model = Net(lambda s, x, memory: Memory(torch.cat([memory.rows, s.a(x)[:, None]], 1)))
    artifact, memory = (
        exportkit.export(model, (torch.randn(2, 6), Memory(torch.randn(2, 3, 6)))),
        Memory(torch.ones(4, 0, 6)),
    )
    for (x,) in rows(4, 4):
        memory = artifact(x, memory)
    assert type(memory) is Memory and memory.rows.shape == (4, 2, 6)


def test_object_that_is_no_module_lists_its_networks(own):
    for holder, call in [
        (types.SimpleNamespace(parts=[mlp()]), "it.parts[0]"),
        (types.SimpleNamespace(net=mlp()), "it.net"),
    ]:
        with pytest.raises(exportkit.InputError) as caught:
            exportkit.export(holder, *rows(2))
        assert f"exportkit.export({call}, example)" in caught.value.fix


def test_example_adapter_works_as_a_separate_package(tmp_path, monkeypatch):
    root = Path(__file__).parents[1]
    example = root / "examples" / "meter_adapter"
    for name in ("exportkit_meter.py", "meter.py"):
        assert (example / name).read_text() in (root / "docs" / "writing-an-adapter.md").read_text()
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, example], check=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    printed = python("from exportkit.cli import main; main()", "export", "meter:small", cwd=tmp_path)
    assert "onnx: passed" in printed and "float32[batch, sequence]" in printed


def test_lightning_module_after_training(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.example_input_array = mlp(), torch.randn(2, 6)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    settings = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")
    trainer, model, ((x,),) = lightning.Trainer(max_epochs=1, default_root_dir=tmp_path, **settings), Learner(), rows(5)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 6), 4))
    restored = exportkit.load_weights(Learner(), trainer.checkpoint_callback.best_model_path)
    for one in (model, restored):
        assert_same(exportkit.export(one)(x), model(x))


@pytest.mark.parametrize("kind", ["vit", "mixtral"])
def test_keys_that_transformers_renames_on_saving(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
    sizes |= dict(vocab_size=99, num_key_value_heads=1, num_local_experts=2) if kind == "mixtral" else {}
    build = lambda **more: transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes | more))
    (saved := build()).save_pretrained(tmp_path)
    loaded = exportkit.load_weights(nn.DataParallel(build()), tmp_path)
    torch.testing.assert_close(loaded.module.state_dict(), saved.state_dict(), rtol=0, atol=0, check_device=False)
    with pytest.raises(exportkit.CheckpointError, match="does not fit"):
        exportkit.load_weights(build(num_hidden_layers=2), tmp_path)


@pytest.mark.parametrize(
    ("hook", "answer", "message"),
    [
        ("trace_patches", lambda *_: 1 / 0, "OwnAdapter fails in `trace_patches`"),
        ("dim_roles", lambda *_: {1: "time"}, "the roles are"),
        ("dim_roles", lambda *_: {2: "sequence"}, "it has 2 dims"),
    ],
)
def test_fault_of_an_adapter_is_named(own, monkeypatch, hook, answer, message):
    monkeypatch.setattr(OwnAdapter, hook, answer)
    with pytest.raises(exportkit.PrepareError, match=message):
        exportkit.capture(mlp(), *rows(2))


def test_fault_of_a_hook_that_yields_is_named(own, monkeypatch):
    def trace_patches(self, model, hide_tracing):
        yield {}["missing"]

    monkeypatch.setattr(OwnAdapter, "trace_patches", trace_patches)
    with pytest.raises(exportkit.PrepareError, match="fails in `trace_patches`"):
        exportkit.export(torch.nn.Linear(6, 3), torch.randn(2, 6))


@pytest.mark.slow
def test_sentence_transformer_inside_a_wrapper():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    artifact, texts = exportkit.export(torch.nn.DataParallel(model)), ["The ferry leaves at dawn.", "No."]
    got = artifact(**model.tokenizer(texts, padding=True, return_tensors="pt"))["sentence_embedding"]
    torch.testing.assert_close(got, model.encode(texts, convert_to_tensor=True), atol=1e-4, rtol=1e-4)
