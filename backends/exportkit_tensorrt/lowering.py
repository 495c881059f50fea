"""Builds an engine, and where that fails finds the operator to blame."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock

from exportkit import plugin
from exportkit.plugin import Guard, Lowered, LowerError, Program
from exportkit_onnx import Dialect, OnnxBackend, OnnxOptions, session_options, write_onnx
from exportkit_tensorrt import packages
from exportkit_tensorrt.packages import STRAIGHT
from exportkit_tensorrt.profiles import Profile, choose_profile
from exportkit_tensorrt.rewrites import REWRITES

if TYPE_CHECKING:
    from exportkit_tensorrt.options import TensorRTOptions

_PORT_TYPES = ("float32", "float16", "bfloat16", "int32", "int64", "bool", "uint8")
_NARROW = (torch.uint8, torch.int8, torch.int16)
_CHECKED = Dialect(without_float64=True, widened=_NARROW)
_BUILT = Dialect(
    without_float64=True, widened=_NARROW, native=(torch.bfloat16,), signed_weights=True, checks_as_outputs=True
)
_NEEDS_THE_HOST = ("If", "Loop", "NonZero", "NonMaxSuppression", "Unique")
_READS_A_VALUE = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


class _Rejected(Exception):
    """TensorRT's own reason."""


def _refuse_narrowing(program: Program) -> None:
    (method,) = program.methods.values()
    for port in (*method.signature.inputs, *method.signature.outputs):
        if port.dtype not in _PORT_TYPES:
            users = (user for node in plugin.inputs_of(method.graph) for user in node.users)
            first = next((user for user in users if isinstance(user.meta.get("val"), torch.Tensor)), None)
            place = f", as at {plugin.describe(first)}" if first else ""
            raise LowerError(
                f"TensorRT has no {port.dtype}, which `{port.name}` is{place}.", fix="convert the model and its inputs."
            )
    for node in program.nodes():
        if getattr(node.meta.get("val"), "dtype", None) in (torch.float64, torch.complex128):
            message = f"TensorRT would silently compute {plugin.describe(node)} in float32, not float64."
            raise LowerError(message, plugin.line_of(node), 'export with precision="fp32".')


def _monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            plugin.progress(f"building the engine: {phase_name}, {step + 1} of {self.steps.get(phase_name, '?')}")
            return True

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()


def _configured(trt: Any, builder: Any, options: TensorRTOptions) -> Any:
    config = builder.create_builder_config()
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace)
    if options.hardware_compatible and trt.__name__ == "tensorrt":
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
    return config


def _build(trt: Any, program: Program, profile: Profile, graph_file: Path, options: TensorRTOptions) -> Any:
    operators = write_onnx(program.copy(), graph_file, OnnxOptions(decompositions=REWRITES), _BUILT).operators
    logger = packages.logger(trt)
    logger.take()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph_file)):
        raise _Rejected(" ".join(parser.get_error(0).desc().split())[:300] if parser.num_errors else logger.take())
    for check in [network.get_output(index) for index in range(network.num_outputs)]:
        if Guard.find(check.name):
            network.unmark_output(check)
            network.add_assertion(check, check.name)
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise _Rejected(f"the values in `{tensor.name}` set a size, and an engine needs bounds for those")
    reads_data = any(node.target in _READS_A_VALUE for node in program.nodes())
    network.name = "exportkit" if reads_data or operators.intersection(_NEEDS_THE_HOST) else STRAIGHT
    config, monitor = _configured(trt, builder, options), _monitor(trt)
    config.progress_monitor = monitor
    if profile:
        shapes = builder.create_optimization_profile()
        for port in program.methods["forward"].signature.inputs:
            corners = ([profile[dim][k] if isinstance(dim, str) else dim for dim in port.shape or ()] for k in range(3))
            shapes.set_shape(port.name, *corners)
        config.add_optimization_profile(shapes)
    if cache_file := options.timing_cache and Path(options.timing_cache):
        cache = config.create_timing_cache(cache_file.read_bytes() if cache_file.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, False):
            raise plugin.InputError(
                f"{cache_file} is not a timing cache of this GPU and TensorRT version.", fix="name a new file."
            )
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise _Rejected(logger.take())
    if cache_file:
        with FileLock(f"{cache_file}.lock"):
            (partial := Path(f"{cache_file}.part")).write_bytes(config.get_timing_cache().serialize())
            partial.replace(cache_file)
    return engine


def _blame(trt: Any, program: Program, profile: Profile, options: TensorRTOptions, reason: object) -> LowerError:
    """TensorRT's messages seldom name a layer of ours, so ever shorter beginnings of the graph are built."""
    plugin.progress("finding the operator that TensorRT rejects")

    def fails(piece: Program) -> bool:
        with tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
            try:
                _build(trt, piece, profile, Path(folder, "piece.onnx"), options)
            except _Rejected:
                return True
        return False

    node = plugin.first_failing(program, fails)
    tests = (other for other in program.nodes() if other.target in plugin.ASSERTIONS and "guard" not in other.meta)
    if node is None and (test := next(tests, None)):  # it has no result, so no beginning of the graph ends in it
        message = f"{trt.__name__} cannot build the model's test of a tensor's values: {reason}"
        return LowerError(message, plugin.line_of(test), 'move that test out of the model, or use backend="onnx".')
    what = plugin.describe(node) if node else "the graph"
    return LowerError(
        f"{trt.__name__} cannot build {what}: {reason}", node and plugin.line_of(node), 'use backend="onnx".'
    )


def _runs_on(trt: Any, options: TensorRTOptions) -> str:
    if trt.__name__ == "tensorrt_rtx":
        gpus = "RTX GPUs from Ampere on"
    else:
        gpus = "GPUs from Ampere on" if options.hardware_compatible else torch.cuda.get_device_name()
    return f"{gpus}, with {trt.__name__} {trt.__version__} on this operating system"


def lower(program: Program, path: Path, options: TensorRTOptions) -> Lowered:
    usable = [name for name in packages.installed() if name == "tensorrt_rtx" or torch.cuda.is_available()]
    name: str = options.package or [*usable, "tensorrt"][0]
    trt = packages.imported(name)
    if name not in usable:
        raise LowerError("tensorrt builds only on a machine with a GPU.", fix=packages.HOW_TO_INSTALL)
    _refuse_narrowing(program)
    profile = choose_profile(program.methods["forward"], options.profile)
    with tempfile.TemporaryDirectory(prefix="exportkit-") as folder:
        try:
            path.write_bytes(_build(trt, program, profile, Path(folder, "graph.onnx"), options))
        except _Rejected as reason:
            raise _blame(trt, program, profile, options, reason) from None
    return Lowered(
        notes=["TF32 arithmetic is allowed"] if options.tf32 else [],
        device_type="cuda",
        runs_on=_runs_on(trt, options),
        versions={name: trt.__version__},
        limits={dim: (low, high) for dim, (low, _, high) in profile.items()},
        stand_in=_StandIn(),
    )


class _StandIn(OnnxBackend):
    """The graph that TensorRT gets, for onnxruntime. Only its bf16 operators differ: they compute in float32."""

    def lower(self, program: Program, path: Path, options: Any) -> Lowered:
        return Lowered(write_onnx(program, path, OnnxOptions(decompositions=REWRITES), _CHECKED).side_files)

    def load(self, path: Path, device: torch.device, options: Any = None) -> plugin.Runner:
        options = session_options()
        # On some CPUs, onnxruntime's integer kernels overflow with TensorRT's 8-bit weights.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        return super().load(path, device, options)

    open = plugin.Backend.open
