"""An artifact does what eager inference does, also beside its result."""

import pytest
import torch
from torch import nn

import exportkit
from support import Net, assert_same, check, mlp, natively, rows


def shifting(self, x, cache):
    cache[:, 1:] = cache[:, :-1].clone()
    cache[:, 0] = x
    return cache.sum(1)


def test_write_to_an_argument_reaches_the_caller(backend):
    model = Net(shifting)
    artifact = exportkit.export(model, (torch.randn(2, 6), torch.randn(2, 3, 6)), backend=backend)
    own, cache = torch.zeros(2, 5, 3, 6)
    for (x,) in rows(5, 5, 5):
        _, written = natively(artifact.path)(x, cache.clone())
        assert_same(artifact(x, cache), model(x, own))
        assert_same([cache, written], [own, own])


def test_assignment_into_a_dict_reaches_the_caller():
    def forward(self, batch):
        batch["hidden"] = self.a(batch["x"])
        return batch["hidden"].sum(1)

    model, batch = Net(forward), {"x": torch.randn(4, 6)}
    exportkit.export(model, ({"x": torch.randn(2, 6)},))(batch)
    assert_same(batch["hidden"], model.a(batch["x"]))


def test_written_argument_may_not_overlap_another():
    artifact, cache = exportkit.export(Net(shifting), (torch.randn(2, 6), torch.randn(2, 3, 6))), torch.randn(2, 3, 6)
    with pytest.raises(exportkit.InputError, match="shares its memory"):
        artifact(cache[:, 1], cache)


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8)])
def test_transformer_encoder_zeroes_padding_as_in_inference(norm):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm)
    model = Net(lambda s, x, padding: s.encoder(x, src_key_padding_mask=padding).mean(1), encoder=encoder)
    call = lambda *kept: (torch.randn(len(kept), kept[0], 8), torch.arange(kept[0]) >= torch.tensor(kept)[:, None])
    check(model, [call(5, 3), call(6, 6, 1)], [call(7, 2, 6), call(4, 4)])


def test_default_example_has_token_types():
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=99, hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
    model = transformers.BertModel(transformers.BertConfig(**sizes)).eval()
    artifact, ids = exportkit.export(model), torch.randint(99, (3, 8))
    call = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for given in (call, {**call, "token_type_ids": ids % 2}):
        assert_same(artifact(**given), model(**given))


def test_dropout_left_on_in_an_eval_model_needs_a_choice():
    model, ((x,),) = nn.Sequential(mlp(6, 64), nn.Dropout()).eval(), rows(4)
    model[1].train()
    with pytest.raises(exportkit.PrepareError, match=r'(?s)`1` \(Dropout\).*modes="eval".*modes="keep"'):
        exportkit.export(model, x)
    assert_same(exportkit.export(model, x, modes="eval")(x), model[0](x))
    kept = exportkit.export(model, x, modes="keep")
    assert 0.3 < (kept(x) == 0).float().mean() < 0.7 and not torch.equal(kept(x), kept(x))
    assert model[1].training and not model.training


def test_train_mode_that_changes_nothing_needs_no_choice():
    model = mlp()
    model[0].train()
    check(model, rows(2), rows(3), backends=["onnx"])


CHANGES = {
    "replaced": lambda model: model.load_state_dict(Net(None).state_dict(), assign=True),
    "in place": lambda model: model.a.weight.data.mul_(2),
    "attribute": lambda model: setattr(model, "gain", 3),
    "new attribute": lambda model: setattr(model, "offset", 1),
    "submodule": lambda model: setattr(model, "a", nn.Linear(6, 6)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_stale_capture_is_refused(name):
    model = Net(lambda s, x: s.a(x) * s.gain + getattr(s, "offset", 0), gain=2)
    captured = exportkit.capture(model, *rows(2))
    model(*rows(3)[0])
    model.remark = "no code reads this"
    exportkit.export(captured, verify=False)
    CHANGES[name](model)
    with pytest.raises(exportkit.InputError, match="changed since it was captured"):
        exportkit.export(captured, verify=False)


_is_exporting = torch.compiler.is_exporting


def test_test_for_tracing_that_was_taken_on_import():
    artifact = exportkit.export(Net(lambda s, x: x * (2 if _is_exporting() else 3)), *rows(2))
    assert_same(artifact(torch.ones(1, 6)), torch.full((1, 6), 3.0))


@pytest.mark.filterwarnings("ignore:.*uint8")
def test_byte_mask_in_where():
    model = Net(lambda s, x: torch.where((x > 0).byte(), s.a(x), x))
    assert_same(exportkit.export(model, torch.randn(2, 6))(x := torch.randn(5, 6)), model(x))
