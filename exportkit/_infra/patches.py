"""Every patch that the core makes. Adapters and backends declare theirs in a `patches.py` of their own."""

from exportkit._infra.patching import Patch

_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()


def _of(owner: str, names: str) -> tuple[str, ...]:
    return tuple(f"{owner}.{name}" for name in names.split())


# During an export or a load.

WARNINGS = Patch(("warnings.showwarning",), "Warnings of the exporting thread go to the debug log.", all_threads=True)
COMPILED_CODE = Patch(("torch._dynamo.eval_frame._callback_from_stance",), "Code under `torch.compile` runs as Python.")
FULL_GRAPHS = Patch(
    ("torch._dynamo.eval_frame.set_fullgraph_compiled_frame_count",),
    "`fullgraph=True` would raise, since nothing is compiled.",
    adds=True,
)

# Whenever the model is run or traced.

CUDA_CALLS = Patch(
    (
        *(f"torch.cuda.{name}Tensor" for name in _TYPES),
        *_of("torch.cuda", "synchronize current_device set_device device.__init__ device.__enter__ device.__exit__"),
        *_of("torch.nn", "parallel.data_parallel RNNBase.flatten_parameters"),
    ),
    "Code that names a GPU runs on the model's one device.",
)
CUDA_AUTOCAST = Patch(("torch.set_autocast_enabled",), "A CUDA autocast region computes in the model's own dtype.")
COLLECTIVES = Patch(
    ("torch.distributed.*", "torch.distributed._functional_collectives.*"), "A collective needs no other rank."
)
PYTHON_RANDOM = Patch(
    ("random.*", "numpy.random.*", "torch.manual_seed"), "Draws are noticed, and leave the user's streams alone."
)
FAST_PATH = Patch(
    ("torch.backends.mha.get_fastpath_enabled", "torch.nn.TransformerEncoder.forward"),
    "Padded positions are zeroed as in inference, without the fused kernel.",
)

# While the model is run through its own wrappers.

REPLICA_THREADS = Patch(("torch.nn.DataParallel.parallel_apply",), "Replicas run in turn, where writes are undone.")

# During a trace.

STDERR = Patch(("sys.stderr",), "The graph that a failed trace prints goes to the debug log.", all_threads=True)
EXPORT_FLAGS = Patch(
    _of("torch.compiler", "is_compiling is_exporting"), "They stay false on other threads.", all_threads=True
)
EXPORT_CONSTRAINTS = Patch(
    _of(
        "torch.export._trace",
        "produce_guards_and_solve_constraints _get_range_constraints apply_runtime_assertion_pass",
    ),
    "exportkit keeps the guards itself.",
)
EXPORT_REGIONS = Patch(
    (
        "torch._export.passes.replace_autocast_with_hop_pass.replace_autocast_with_hop_pass",
        "torch._export.passes.replace_set_grad_with_hop_pass.replace_set_grad_with_hop_pass",
    ),
    "Autocast and gradient regions stay inline.",
)
EXPORT_VERIFIER = Patch(
    ("torch.export._trace._verify_nn_module_stack", "torch.export.ExportedProgram.validate"),
    "They take time, and nothing uses what they check.",
)
SHAPE_CACHE = Patch(
    ("torch.fx.experimental.proxy_tensor.proxy_call",), "Equal layers share the inference of their shapes."
)
TENSOR_META = Patch(
    ("torch.fx.experimental.proxy_tensor._extract_tensor_metadata",), "It takes time, and nothing reads its result."
)
UNBACKED_SIZES = Patch(
    ("torch._library.fake_impl.FakeImplCtx.create_unbacked_symint",), "A size that follows from data may be 0 or 1."
)
BOOL_TESTS = Patch(("torch.Tensor.__bool__", "torch.SymBool.__bool__"), "An `if` on a tensor becomes a branch.")
COND_AND_WHILE = Patch(_of("torch", "cond while_loop"), "Their functions are traced with these patches, not by dynamo.")
SIZE_LOOKUPS = Patch(_of("torch.SymInt", "__hash__ __repr__"), "A lookup by a size, or by its text, leaves a guard.")
SIZE_CONVERSIONS = Patch(
    (
        *_of("torch.SymInt", "__int__ __index__"),
        *_of("torch.SymFloat", "__int__ __float__"),
        "torch.Tensor.__iter__",
        "torch._subclasses.FakeTensor.tolist",
    ),
    "They show which code turns a size into a plain number.",
)
NUMBER_BUILTINS = Patch(
    _of("builtins", "len min max isinstance int float"), "In the model's own modules, they keep sizes symbolic."
)
SIZE_QUOTIENTS = Patch(("torch.SymInt.__truediv__",), "`int(size / count)` becomes a floor division.")
SQUARE_ROOTS = Patch(
    ("math.sqrt", "torch.SymInt.sqrt", "torch.SymFloat.sqrt"), "The root of a size stays symbolic.", adds=True
)
SIZE_LOOPS = Patch(
    ("torch.Tensor.__iter__", *_of("builtins", "range enumerate zip len")), "A `for` over a free size becomes a loop."
)
CLOCKS = Patch(_of("time", "time perf_counter monotonic"), "A time limit in the model does not run out.")
STATEMENTS = Patch(
    ("types.FunctionType.__code__",),
    "A function's `if`s and loops become blocks. On plain values the new code acts as the old.",
    all_threads=True,
)
PADDED_LISTS = Patch(("torch.nn.utils.rnn.pad_sequence",), "It takes a list whose length is free.")
LEGACY_CONSTRUCTORS = Patch(
    (*(f"torch.{name}Tensor" for name in _TYPES), "torch.autograd.Variable"), "They would bypass the tracer."
)
RNN_CHECKS = Patch(
    ("torch.nn.RNNBase.check_forward_args", "torch.nn.LSTM.check_forward_args"), "They would fix a packed batch's size."
)

# During a trace, once an earlier one has shown the need.

NUMPY_CALLS = Patch(
    (*_of("torch", "from_numpy as_tensor tensor"), *_of("numpy", "asarray array ascontiguousarray")),
    "Arrays made from traced tensors stay traced.",
)
NUMPY_PROTOCOL = Patch(
    _of("torch._numpy.ndarray", "__array_function__ __array_ufunc__ __array__"),
    "numpy's functions hand over to torch's emulation.",
    adds=True,
)
HIDE_TRACING = Patch(
    _of("torch.compiler", "is_compiling is_exporting"), "The model's code for eager calls is captured."
)

# While a batch worker warms up.
CUDA_START = Patch(("torch._C._ensureCUDADeviceGuardSet",), "A trace would start CUDA, which a fork cannot then use.")

# While a batch job builds its model.

SAFETENSORS_READS = Patch(
    ("safetensors.safe_open", "safetensors.torch.safe_open"),
    "Files that it opens count as the job's inputs.",
    all_threads=True,
)
