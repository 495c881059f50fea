import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel._functions import Scatter
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import exportkit
from support import BACKENDS, Net, assert_same, check, contents, convnet, jit, mlp, rows

pytestmark = pytest.mark.usefixtures("each_device")
IMAGES = {"shape": (3, 8, 8)}
WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "OptimizedModule": torch.compile,
    "CheckpointWrapper": checkpoint_wrapper,
    "AveragedModel": torch.optim.swa_utils.AveragedModel,
    "DistributedDataParallel": nn.parallel.DistributedDataParallel,
}


@pytest.fixture
def scattering(monkeypatch, each_device):
    """Without a GPU DataParallel passes through. This sends it down its real path, with the CPU as both devices."""
    if each_device == "cuda":
        return lambda module, cls=nn.DataParallel: cls(module, [0, torch.cuda.device_count() - 1])
    monkeypatch.setattr(
        Scatter, "forward", staticmethod(lambda ctx, devices, sizes, dim, x: x.chunk(len(devices), dim))
    )
    monkeypatch.setattr(nn.DataParallel, "replicate", lambda self, module, devices: [module] * len(devices))
    monkeypatch.setattr(
        nn.DataParallel, "parallel_apply", lambda self, parts, a, k: [m(*x) for m, x in zip(parts, a, strict=True)]
    )
    monkeypatch.setattr(nn.DataParallel, "gather", lambda self, outputs, device: torch.cat(outputs))

    def wrap(module, cls=nn.DataParallel):
        wrapper = cls(module)
        wrapper.device_ids, wrapper.src_device_obj, wrapper.output_device = [0, 1], torch.device("cpu"), 0
        wrapper.dim = 0
        return wrapper

    return wrap


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapper_is_erased(name, group_of_one):
    net = convnet()
    for artifact in check(WRAPPERS[name](copy.deepcopy(net)), rows(2, **IMAGES), rows(1, 5, **IMAGES), net):
        assert artifact.report.erased == [f"{name} at the root"]
        assert ("original model", "passed") in [(c.device, c.status) for c in artifact.report.checks]
        assert not any(
            word in contents(artifact.path) for word in (b"module.0", b"module_0", b"_orig_mod", b"_wrapped")
        )


def test_stock_trace_fails_on_scatter_and_export_does_not(scattering, tmp_path):
    net = convnet()
    model = scattering(net).eval()
    with pytest.raises(RuntimeError, match="Python function call 'Scatter'|as a constant"):
        jit.save(jit.trace(model, rows(4, **IMAGES)[0], check_trace=False), tmp_path / "stock.pt")
    check(model, rows(4, **IMAGES), rows(1, 7, **IMAGES), net)


def test_only_the_encoder_is_wrapped(scattering):
    eyes = convnet()
    agent = Net(lambda s, x: (s.actor(seen := s.eyes(x)), s.critic(seen)), eyes=eyes, actor=mlp(3, 2), critic=mlp(3, 1))
    plain = copy.deepcopy(agent)
    agent.eyes = scattering(eyes)
    *_, scripted, _ = check(agent, rows(4, **IMAGES), rows(1, 3, **IMAGES), plain)
    assert "eyes.0.weight" in jit.load(scripted.path).state_dict()


def test_wrapper_that_changes_the_maths_is_refused(scattering):
    model = scattering(Net(lambda s, x: x - x.mean(0)))
    with pytest.raises(exportkit.VerifyError, match="Without its wrappers"):
        exportkit.export(model, torch.randn(4, 6))


def test_hooks_overrides_and_uses_of_module_survive():
    class Scaled(nn.DataParallel):
        def forward(self, x):
            return super().forward(x / 4) + self.module[2].bias

    net = mlp()
    model = Scaled(net)
    model.register_forward_hook(lambda module, args, result: result * 3)
    check(model, rows(2), rows(1, 5), lambda x: (net(x / 4) + net[2].bias) * 3)


def test_getattr_that_recurses_for_ever(scattering):
    class Broken(nn.DataParallel):
        def __getattr__(self, name):
            return getattr(self.module, name)

    inner = Net(lambda s, x: s.a(x), gain=2.0)
    model = Net(lambda s, x: s.part(x) * s.part.gain, part=scattering(inner, Broken))
    with pytest.raises(RecursionError):
        model(torch.randn(2, 6))
    artifact, *_ = check(model, rows(2), rows(1, 5), lambda x: inner(x) * 2)
    assert ("original model", "not run") in [(c.device, c.status) for c in artifact.report.checks]
    assert type(model.part) is Broken


def test_real_submodule_named_module_keeps_its_name():
    model = nn.DataParallel(Net(lambda s, x: s.module(x), module=nn.Linear(6, 2)))
    artifact = exportkit.export(model, torch.randn(2, 6), backend="torchscript")
    assert set(jit.load(artifact.path).state_dict()) == {"module.weight", "module.bias"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_calls(reentrant):
    check(Net(lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=reentrant)), rows(2), rows(1, 5))


def test_functional_data_parallel_and_module_compile():
    model = Net(lambda s, x: nn.parallel.data_parallel(s.a, x, [0, 1]) + s.b(x))
    plain = copy.deepcopy(model)
    model.b.compile()
    check(model, rows(2), rows(1, 5), lambda x: plain.a(x) + plain.b(x))


@pytest.mark.parametrize(
    "hook",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        nn.utils.parametrizations.weight_norm,
        lambda m: prune.l1_unstructured(m, "weight", 0.5),
    ],
)
def test_weight_hooks_use_current_weights(hook):
    layer = hook(nn.Linear(6, 3)).eval()
    layer.load_state_dict({key: value * 2 for key, value in layer.state_dict().items()})
    wanted = lambda x: layer(x)
    check(nn.Sequential(layer).eval(), rows(2), rows(1, 5), wanted)


def test_feature_hook_that_closes_over_the_model():
    model = Net(lambda s, x: (s.b(s.a(x)), s.seen.pop()), seen=[])
    model.a.register_forward_hook(lambda module, args, result: model.seen.append(result))
    check(model, rows(2), rows(1, 5), model)


def state_of(model):
    modules = [(type(m), dict(vars(m)).keys(), m.training, list(m._forward_hooks)) for m in model.modules()]
    return modules, [(id(t), t.requires_grad, t.tolist()) for t in (*model.parameters(), *model.buffers())]


@pytest.mark.parametrize("fails", [False, True])
def test_model_example_and_globals_are_left_as_found(fails):
    def forward(self, x):
        x += 1
        self.total += x.sum()
        self.a.weight.data.clamp_(-0.1, 0.1)
        self.last = self.norm(self.a(x))
        return self.last + torch.rand(()) * 0 + (len(set(x.tolist()[0])) if fails else 0)

    model = nn.DataParallel(Net(forward, total=torch.zeros(()), norm=nn.BatchNorm1d(6))).train()
    model.module.norm.eval()
    x = torch.randn(3, 6)
    before = (
        state_of(model),
        x.tolist(),
        torch.get_rng_state().tolist(),
        torch.cuda.FloatTensor,
        torch.cond,
        dict(globals()),
    )
    try:
        exportkit.export(model, x)
        assert not fails
    except exportkit.CaptureError:
        assert fails
    assert before == (
        state_of(model),
        x.tolist(),
        torch.get_rng_state().tolist(),
        torch.cuda.FloatTensor,
        torch.cond,
        globals(),
    )
    assert torch.is_grad_enabled()


def test_train_mode_exports_as_eval():
    net = nn.Sequential(convnet(), nn.Dropout(0.5))
    plain = copy.deepcopy(net).eval()
    artifact, *_ = check(net.train(), rows(2, **IMAGES), rows(1, 5, **IMAGES), plain)
    assert net.training and "train mode was exported as eval mode" in artifact.report.changed


def test_eval_that_merges_weights_does_not_touch_the_model():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if self.training and not mode:
                self.weight.data += 1
            return super().train(mode)

    model = Merging(6, 3)
    weight = model.weight.detach().clone()
    check(model, rows(2), rows(5), copy.deepcopy(model).eval())
    assert torch.equal(model.weight, weight)


class Pair(nn.Module):
    def __init__(self, kind, parts):
        super().__init__()
        self.parts = nn.ModuleList(parts) if kind == "list" else nn.ModuleDict(zip("pq", parts, strict=True))

    def forward(self, x):
        first, second = self.parts.children()
        return second(first(x)) + x


DEVICE_USES = [
    lambda s, x: s.a(x).tanh(),
    lambda s, x: x + torch.arange(6, device=x.device),
    lambda s, x: x * x.new_ones(x.shape[0], 1) + torch.eye(6).to(x)[0],
    lambda s, x: s.a(x.cuda()) + torch.ones(6, device="cuda:1"),
]
nests = st.recursive(
    st.integers(0, len(DEVICE_USES) - 1),
    lambda inner: (
        st.tuples(st.sampled_from(["DataParallel", "OptimizedModule", "CheckpointWrapper"]), inner)
        | st.tuples(st.sampled_from(["list", "dict"]), inner, inner)
    ),
    max_leaves=5,
)


def build(nest, wrapped):
    if isinstance(nest, int):
        return Net(DEVICE_USES[nest] if wrapped or nest != 3 else lambda s, x: s.a(x) + 1)
    parts = [build(part, wrapped) for part in nest[1:]]
    wrapped = wrapped and nest[0] != type(parts[0]).__name__  # compiling twice gives a function
    return Pair(nest[0], parts) if len(parts) == 2 else WRAPPERS[nest[0]](parts[0]) if wrapped else parts[0]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(nests, st.sampled_from(BACKENDS))
def test_random_nests_of_wrappers_containers_and_devices(nest, backend):
    models = []
    for wrapped in (True, False):
        torch.manual_seed(0)
        models.append(build(nest, wrapped))
    x = torch.randn(5, 6)
    artifact = exportkit.export(models[0], torch.randn(2, 6), backend=backend)
    assert_same(artifact(x), models[1](x))
    assert b"cuda" not in contents(artifact.path)
