"""The check must catch every planted fault, say where it is, and raise no false alarm."""

import collections
import html.parser
import json
import pickle
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportkit
from exportkit import plugin
from exportkit.checking.compare import compare
from exportkit.checking.segments import has_near_ties
from exportkit.extension.registry import find_backend
from exportkit.shapes import search
from exportkit.testing import assert_exports
from exportkit_onnx import OnnxBackend
from support import BACKENDS, Net, assert_same, mlp, rows, sequences

aten = torch.ops.aten


def faulty(name, plant):
    """A backend that calls `plant(node, program)` on each node before lowering."""

    class Faulty(type(find_backend(name))):
        def lower(self, program, path, options):
            for node in program.nodes():
                plant(node, program)
            return super().lower(program, path, options)

    return Faulty()


def tampered(change):
    """A backend whose runner passes its outputs through `change(outputs, inputs)`."""

    class Tampered(type(find_backend("onnx"))):
        def load(self, path, device):
            run = super().load(path, device)
            return lambda method, inputs: change(run(method, inputs), inputs)

    return Tampered()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        steps = torch.arange(x.shape[1], device=x.device)[:, None]
        return x + torch.tanh(self.layer(x) * 0.5 + steps / 9) / x.shape[1]


def swapped_operator(node, program):
    node.target = {aten.tanh.default: aten.sigmoid.default}.get(node.target, node.target)


def changed_constant(node, program):
    if node.target is aten.mul.Tensor:
        node.update_arg(1, 0.51)


def changed_weight(node, program):
    if node.target is aten.linear.default:
        name = node.args[2].target
        program.weights[name] = program.weights[name] + 0.02


def frozen_size(node, program):
    if node.target is aten.div.Tensor and not isinstance(node.args[1], int):
        node.update_arg(1, 5)


def pinned_device(node, program):
    if node.target is aten.arange.default:
        node.update_kwarg("device", torch.device("cpu"))


def test_planted_faults_are_caught_and_traced():
    captured = exportkit.capture(
        nn.Sequential(*(Block() for _ in range(4))), *sequences((2, 5)), dynamic_shapes=[{0: "b", 1: "t"}]
    )
    found = collections.Counter()
    for backend in BACKENDS:
        for plant in (swapped_operator, changed_constant, changed_weight, frozen_size, pinned_device)[
            : 4 + (backend != "onnx")
        ]:
            for block in "0123":
                planted = faulty(
                    backend,
                    lambda node, program, p=plant, b=block: plugin.module_of(node)[:1] == b and p(node, program),
                )
                with pytest.raises(exportkit.VerifyError) as caught:
                    exportkit.export(captured, backend=planted)
                fault = caught.value.fault
                found[
                    (fault.stage, fault.module[:1]) == ("lower", block) and "test_cross_check.py" in str(fault.line)
                ] += 1
    assert found == {True: 56}


def test_fault_comes_with_a_reproducer_and_the_error_by_layer(tmp_path, capsys):
    with pytest.raises(exportkit.VerifyError, match="first at aten.tanh in submodule `1`") as caught:
        exportkit.export(mlp(), *rows(2), backend=faulty("onnx", swapped_operator), path=tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    assert [layer.error > 0.01 for layer in caught.value.report.layers] == [False, True, True]
    runpy.run_path(caught.value.fault.save_reproducer(tmp_path))
    printed = capsys.readouterr().out
    assert "tanh" in printed and "linear" not in printed
    assert pickle.loads(pickle.dumps(caught.value)).fault.module == "1"


def test_fault_in_capture_is_told_from_one_in_a_pass(tmp_path, monkeypatch):
    part = Net(lambda s, x: x * (3 if type(x) is torch.Tensor else 2))
    model = Net(lambda s, x: s.b(s.part(s.a(x))), part=part)
    with pytest.raises(
        exportkit.VerifyError, match="capture stage, first at aten.mul.Tensor in submodule `part`"
    ) as caught:
        exportkit.export(model, *rows(2))
    with pytest.raises(exportkit.VerifyError):
        runpy.run_path(caught.value.fault.save_reproducer(tmp_path))["reproduce"](model)

    monkeypatch.setitem(
        exportkit.stages.passes.drop_layout_assumptions.__globals__["_ANY_LAYOUT"], aten.tanh.default, aten.sin.default
    )
    with pytest.raises(
        exportkit.VerifyError, match="the pass drop_layout_assumptions, first at aten.sin in submodule `1`"
    ):
        exportkit.export(mlp(), *rows(2))


def overwriting():
    kept = {}
    return lambda outputs, inputs: [kept.setdefault(y.shape, y).copy_(y) for y in outputs]


def drifting():
    calls = iter(range(99))
    return lambda outputs, inputs: [outputs[0] + (next(calls) > 2)]


@pytest.mark.parametrize(
    "change",
    [
        lambda y, x: [y[0].double()],
        lambda y, x: [y[0][:, None]],
        lambda y, x: y * 2,
        lambda y, x: [y[0].index_fill(1, torch.tensor(0), torch.nan)],
        lambda y, x: [y[0] + torch.inf],
        lambda y, x: [y[0] * 1.001],
        lambda y, x: [y[0] + (len(x[0]) == 1)],
        lambda y, x: [y[0] + (len(x[0]) > 2)],
        lambda y, x: [y[0] + (x[0].min() < -3)],
        drifting(),
    ],
)
def test_what_the_example_hides_is_found(change):
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(mlp(), torch.rand(2, 6), backend=tampered(change))


def test_result_that_a_later_call_overwrites_is_found():
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(Net(lambda s, x: x.sum(0)), *rows(2), backend=tampered(overwriting()))


@pytest.mark.parametrize(
    ("model", "example", "hits"),
    [
        (
            Net(lambda s, x, i: x.scatter_add(1, i, x)),
            (torch.rand(1, 6), torch.arange(6)[None]),
            lambda x: len(x[1][0].unique()) < 3,
        ),
        (
            Net(lambda s, x, m: x * m),
            (torch.rand(2, 6), torch.ones(2, 6, dtype=torch.bool)),
            lambda x: not x[1][0].any(),
        ),
        (Net(lambda s, x: x[x > 0.5].sum()), (torch.rand(2, 6),), lambda x: not (x[0] > 0.5).any()),
        (Net(lambda s, x: x.round()), (torch.rand(2, 6),), lambda x: (x[0] % 1 == 0.5).any()),
        (Net(lambda s, x: x * 2 if len(x) > 40 else x), (torch.rand(2, 6),), lambda x: len(x[0]) == 41),
    ],
    ids=["repeated indices", "masked row", "empty selection", "halves", "beyond a guard"],
)
def test_probes_go_where_the_graph_has_risk(model, example, hits):
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(model, example, backend=tampered(lambda y, x: [y[0] + bool(hits(x))]))


def test_plain_model_gets_few_probes_and_rejected_ones_are_reported():
    assert len(exportkit.export(mlp(), *rows(2)).report.checks) == 4
    report = exportkit.export(Net(lambda s, x: F.binary_cross_entropy(x, x.flip(1))), torch.rand(2, 6)).report
    assert any(c.status == "not run" and "the model rejects it" in c.detail for c in report.checks)


def test_lost_guard_is_found():
    def drop(node, program):
        if node.target in plugin.ASSERTIONS:
            node.update_arg(0, True)

    model = Net(lambda s, x: x if x.shape[1] < 9 else x * [2, 3][x.argmax() % 2])
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(model, examples=sequences((2, 3), (2, 5)), backend=faulty("onnx", drop))


def test_ill_conditioned_model_and_near_ties_are_no_false_alarm():
    weight = torch.randn(64, 512)
    cancelling = Net(
        lambda s, x: (F.linear(x, s.w) + 3000).tanh() + F.linear(x + 100, s.w) - F.linear(x * 0 + 100, s.w), w=weight
    )
    report = exportkit.export(cancelling, torch.randn(2, 512), backend=tampered(lambda y, x: [y[0] + 2e-3])).report
    assert any("rounding error" in check.detail for check in report.checks)
    tied = Net(
        lambda s, x: (
            (scores := F.linear(x, s.w).softmax(1).sum(1, keepdim=True) * (x * 0 + 1) + x.sin() * 1e-8).argmax(1)[
                :, None
            ]
            + 0 * scores.topk(3).indices
        ),
        w=weight,
    )
    assert exportkit.export(tied, torch.randn(4, 512)).report.status == "passed"
    assert exportkit.export(Net(lambda s, x: x.round().topk(3)), torch.randn(4, 50)).report.status == "passed"


def test_wrong_index_without_a_tie_is_found():
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(Net(lambda s, x: s.a(x).argmax(1)), *rows(4), backend=tampered(lambda y, x: [(y[0] + 1) % 6]))


def test_tolerance_option():
    off = tampered(lambda y, x: [y[0] + 1e-3])
    assert exportkit.export(mlp(), *rows(2), backend=off, verify=exportkit.Verify(atol=2e-3)).report.status == "passed"
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(mlp(), *rows(2), backend=off, verify=exportkit.Verify(atol=5e-4))


def test_comparator():
    fill = torch.tensor([-1e9, -1e9, -1e9, 1.0, 2.0])
    assert not compare([fill + torch.tensor([0, 0, 0, 0.01, 0])], [fill]).agrees
    assert not compare([torch.tensor([2**60 + 1])], [torch.tensor([2**60])]).agrees
    assert not compare([torch.tensor([0.0])], [torch.tensor([torch.nan])]).agrees
    assert not compare([torch.ones(1).double() + 1e-8], [torch.ones(1).double()]).agrees
    odd = torch.tensor([torch.nan, torch.inf, 1.0])
    assert compare([odd + 1e-7], [odd]).agrees


def test_model_that_returns_only_nan_is_refused():
    model = mlp()
    model[2].bias.data.fill_(torch.nan)
    with pytest.raises(exportkit.VerifyError, match="only NaN"):
        exportkit.export(model, *rows(2))


def sampler(self, x):
    return (mean := self.a(x)), mean + torch.randn_like(mean), F.dropout(mean, 0.3, training=True)


def test_random_outputs_are_compared_in_distribution(backend):
    artifact, (x,) = exportkit.export(model := Net(sampler), *rows(4), backend=backend), *rows(3)
    assert any("in distribution" in check.detail for check in artifact.report.checks)
    assert_same(artifact(x)[0], model.a(x))
    assert not torch.equal(artifact(x)[1], artifact(x)[1])
    assert exportkit.verify(artifact.path).status == exportkit.verify(artifact.path, model).status == "passed"


@pytest.mark.parametrize("change", [lambda m, s: m, lambda m, s: s + 0.7, lambda m, s: m + (s - m) * 2])
def test_wrong_distribution_is_found(change):
    with pytest.raises(exportkit.VerifyError, match="distribution"):
        exportkit.export(
            Net(sampler), *rows(8), backend=tampered(lambda y, x: [y[0], change(*y[:2]), y[2]] if len(y) == 3 else y)
        )


def test_verify_again(backend, monkeypatch):
    model = Net(lambda s, x, scale: s.a(x) * scale)
    artifact = exportkit.export(model, (torch.randn(2, 6), 2), backend=backend)
    assert exportkit.verify(artifact.path).status == exportkit.verify(artifact.path, model).status == "passed"
    with pytest.raises(exportkit.VerifyError):
        exportkit.verify(artifact.path, Net(model.function))
    cls, load = type(find_backend(backend)), type(find_backend(backend)).load
    monkeypatch.setattr(cls, "load", lambda *a: lambda m, x: [load(*a)(m, x)[0] * 1.01])
    with pytest.raises(exportkit.VerifyError, match="wrong on cpu"):
        exportkit.verify(artifact.path)


def test_unchecked_export_is_never_called_passed():
    artifact = exportkit.export(model := mlp(), *rows(2), verify=False)
    assert artifact.report.status == exportkit.verify(artifact.path).status == "not run"
    assert exportkit.verify(artifact.path, model).status == "passed"


def test_report_formats(tmp_path):
    model = nn.DataParallel(nn.Sequential(collections.OrderedDict([("<script>é", mlp())])))
    report = exportkit.export(model, *rows(2), backend="pt2", verify=exportkit.Verify(layers=True)).report
    report.save(tmp_path / "r.json")
    report.save(tmp_path / "r.html")
    assert json.loads((tmp_path / "r.json").read_text())["erased"] == ["DataParallel at the root"]
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert tags.count("rect") == 3 and not {"script", "link", "src", "href"} & set(tags)
    assert "(simulated)" in str(report) and "<table>" in report._repr_html_()


def test_assert_exports():
    assert assert_exports(mlp(), *rows(2), backend=BACKENDS).manifest.backend == "pt2"
    with pytest.raises(AssertionError, match="aten.tanh"):
        assert_exports(mlp(), *rows(2), backend=faulty("onnx", swapped_operator))


def test_unknown_error_beyond_the_valid_sizes_is_not_a_pass():
    class Vague(OnnxBackend):
        def load(self, path, device):
            plain = super().load(path, device)

            def run(method, inputs):
                if len(inputs[0]) > 4:
                    raise OSError("lost")
                return plain(method, inputs)

            return run

    shapes = ({0: torch.export.Dim("batch", max=4)},)
    for backend, status in [("onnx", "passed"), (Vague(), "not run")]:
        report = exportkit.export(mlp(), *rows(2), backend=backend, dynamic_shapes=shapes).report
        assert {check.status for check in report.checks if check.probe == "batch=5"} == {status}


def test_running_out_of_memory_is_no_rejection():
    def forward(self, x):
        if type(x) is torch.Tensor and len(x) == 3:
            raise MemoryError
        return self.a(x)

    checks = exportkit.export(Net(forward), *rows(2)).report.checks
    assert [check.detail for check in checks if check.status != "passed"] == ["out of memory"]


def test_fault_of_our_own_is_no_rejection(monkeypatch):
    from exportkit.eager.view import View

    plain = View.call
    monkeypatch.setattr(
        View,
        "call",
        lambda view, entry, named, *rest: plain(view, entry, named if len(named["input"]) != 1 else {}, *rest),
    )
    with pytest.raises(exportkit.ExportError, match="exportkit itself failed"):
        exportkit.export(mlp(), *rows(2))


def test_grey_levels_of_a_resize_on_each_side_of_a_size_branch():
    def forward(self, x):
        size = (20, 26) if x.shape[2] < x.shape[3] else (32, 20)
        return nn.functional.interpolate(x, size, mode="bilinear", antialias=True).float() / 255

    examples = [(torch.randint(256, (2, 3, *size), dtype=torch.uint8),) for size in ((48, 64), (90, 56))]
    assert exportkit.export(Net(forward), examples=examples).report.status == "passed"


def test_arithmetic_on_sizes_is_no_near_tie():
    def forward(self, x):
        level = torch.full((), len(x) * 1.0).floor()
        torch._assert_async(level == len(x), "exact")
        return x * level

    program, x = exportkit.capture(Net(forward), *rows(4)).program, torch.randn(4, 6)
    assert not has_near_ties(program, "forward", [x], [x * 4])


WRONG_ONLY = {
    "at length 1": lambda x, mask: x.shape[1] == 1,
    "for more rows": lambda x, mask: len(x) > 8,
    "late in a later row": lambda x, mask: x[1:, 80:].numel() > 0,
    "for late padding": lambda x, mask: not mask[:, 60:].all(),
}


@pytest.mark.parametrize("name", WRONG_ONLY)
def test_short_probes_of_a_costly_model_still_reach_beyond_its_example(name, monkeypatch):
    monkeypatch.setattr(search, "_COSTLY_WORK", 0)
    model, example = Net(lambda s, x, mask: s.a(x) * mask[..., None]), (torch.randn(8, 80, 6), torch.ones(8, 80).bool())
    captured = exportkit.capture(model, example, dynamic_shapes=[{0: "batch", 1: "length"}] * 2)
    lengths = [probe.calls[0][0].shape[1] for probe in captured.plan().probes]
    assert sum(length >= 80 for length in lengths) == 2 < len(lengths)
    with pytest.raises(exportkit.VerifyError):
        exportkit.export(captured, backend=tampered(lambda outputs, inputs: [outputs[0] + WRONG_ONLY[name](*inputs)]))
