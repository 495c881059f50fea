"""A strict stand-in for TensorRT's runtime and for torch.cuda, on host memory. It raises on any call that NVIDIA's
reference forbids or that comes out of order. Work is done only when its stream is waited for."""

import contextlib
import ctypes
import enum
import types

import torch

DataType = enum.Enum("DataType", "FLOAT")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
TensorLocation = enum.Enum("TensorLocation", "DEVICE HOST")


def at(address, shape):
    count = torch.Size(shape).numel()
    memory = (
        torch.frombuffer((ctypes.c_float * count).from_address(address), dtype=torch.float32)
        if count
        else torch.empty(0)
    )
    return memory.view(shape)


class Stream:
    by_handle = {}

    def __init__(self, device=None):
        self.cuda_stream, self.queue, self.has_waited, self.recording = id(self), [], False, None
        Stream.by_handle[self.cuda_stream] = self

    def synchronize(self):
        assert self.recording is None, "synchronised during capture"
        while self.queue:
            self.queue.pop(0)()

    def wait_stream(self, other):
        other.synchronize()
        self.has_waited = True


class Cuda:
    Stream = Stream

    def __init__(self):
        self.current, self.caller, self.replays = None, Stream(), 0
        self.entered, self.breaks_captures = None, False

    @contextlib.contextmanager
    def device(self, device):
        self.current = device
        yield
        self.current = None

    def is_current_stream_capturing(self):
        return self.caller.recording is not None

    def current_stream(self, device):
        return self.caller

    def stream(self, stream):
        assert stream.has_waited, "the inputs may not be ready"
        self.entered = stream
        return contextlib.nullcontext()

    def CUDAGraph(self):
        def replay():
            self.replays += 1
            for work in graph.work:
                work()

        def capture_begin(capture_error_mode):
            assert not self.entered.queue, "capture began with work in flight"
            self.entered.recording = graph.work

        def capture_end():
            self.entered.recording = None
            if self.breaks_captures:
                raise RuntimeError("operation failed due to a previous error during capture")

        graph = types.SimpleNamespace(work=[], replay=replay, capture_begin=capture_begin, capture_end=capture_end)
        return graph


class Context:
    def __init__(self, engine):
        self.engine, self.shape, self.addresses, self.allocator = engine, None, {}, None
        self.warm = self.recorded = False

    def set_input_shape(self, name, shape):
        assert name == "x" and not self.recorded, "a recorded context must not change"
        self.warm &= shape == self.shape
        self.shape, self.addresses = shape if shape[0] <= 8 else None, {}
        return self.shape is not None

    def set_tensor_address(self, name, address):
        assert address and not self.recorded, "a null address, or a recorded context"
        assert address not in [a for other, a in self.addresses.items() if other != name], "two tensors at one address"
        self.addresses[name] = address
        return True

    def infer_shapes(self):
        return [] if self.shape else ["x"]

    def get_tensor_shape(self, name):
        assert self.shape, "an output's shape was asked for before the inputs' were set"
        return (-1,) if self.engine.selects else self.shape

    def set_output_allocator(self, name, allocator):
        self.allocator = allocator
        return True

    def execute_async_v3(self, handle):
        stream, shape, addresses = Stream.by_handle[handle], self.shape, dict(self.addresses)
        assert self.engine.cuda.current is not None and stream is not self.engine.cuda.caller
        assert shape and "x" in addresses and ("y" in addresses or self.allocator), "an address is missing"
        if self.engine.fails:
            return False
        work = lambda: at(addresses["y"], shape).copy_(at(addresses["x"], shape) * 2)
        if stream.recording is not None:
            assert self.warm and not self.engine.selects, "this call cannot be captured"
            stream.recording.append(work)
            self.recorded = True
            return True
        assert stream.has_waited, "the inputs may not be ready"
        stream.has_waited, self.warm = False, True
        if self.engine.selects:
            kept = (x := at(addresses["x"], shape))[x > 0]
            address = self.allocator.reallocate_output_async("y", None, kept.nbytes, 512, handle)
            assert address % 512 == 0
            self.allocator.notify_shape("y", kept.shape)
            work = lambda: at(address, kept.shape).copy_(kept)
        stream.queue.append(work)
        return True


class Engine:
    """Doubles its input, or with `selects` returns its positive elements."""

    num_io_tensors = 2

    def __init__(self, cuda, name, selects=False, fails=False):
        self.cuda, self.name, self.selects, self.fails = cuda, name, selects, fails
        self.get_tensor_name = "xy".__getitem__
        self.get_tensor_mode = {"x": TensorIOMode.INPUT, "y": TensorIOMode.OUTPUT}.get
        self.get_tensor_dtype = lambda name: DataType.FLOAT
        self.get_tensor_location = lambda name: TensorLocation.DEVICE

    def create_execution_context(self):
        assert self.cuda.current is not None
        return Context(self)


def tensorrt(engine):
    def deserialize(data):
        assert engine.cuda.current is not None, "no device is current"
        return engine if data == b"engine" else None

    module = types.ModuleType("tensorrt")
    vars(module).update(
        ILogger=type("ILogger", (), {}),
        IOutputAllocator=type("IOutputAllocator", (), {}),
        Runtime=lambda logger: types.SimpleNamespace(deserialize_cuda_engine=deserialize),
        TensorIOMode=TensorIOMode,
        TensorLocation=TensorLocation,
    )
    return module
