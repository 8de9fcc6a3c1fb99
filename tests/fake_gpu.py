"""A stand-in for the GPU, under the real `cuda-bindings` and `tensorrt-rtx` modules.

Device memory is host memory with checked bounds. A stream runs nothing until something waits for it, so a missing
event or synchronisation gives a wrong result. Engines are really built; running one runs the ONNX graph it names.
"""

import ctypes
import itertools
import re
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorrt_rtx
from cuda.bindings import driver

from imlvit_deploy.backends.onnxruntime import CPU, import_onnxruntime, session_options

RESULT = driver.CUresult
ATTRIBUTE = driver.CUpointer_attribute
PRIMARY, LEGACY = 100, 1
NEEDS_NO_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuCtxGet", "cuCtxPush", "cuCtxSynchronize")
REAL = dict(vars(driver))
REAL_TENSORRT = SimpleNamespace(**vars(tensorrt_rtx))
_accepted = set()


class Refused(Exception):
    pass


class Stream:
    def __init__(self, context):
        self.context, self.work, self.done, self.capture = context, [], 0, None

    def add(self, step):
        (self.work if self.capture is None else self.capture).append(step)

    def run(self, until=None):
        while self.done < (len(self.work) if until is None else until):
            step, self.work[self.done] = self.work[self.done], None
            self.done += 1
            step()


class FakeGpu:
    def __init__(self):
        self.lock = threading.RLock()
        self.numbers = itertools.count(1000)
        self.stacks = defaultdict(list)
        self.live = {}
        self.blocks = {}
        self.default_stream = Stream(None)
        self.calls = Counter()
        self.copied = Counter()
        self.fail = {}
        """A function's name, and the code that its next call returns."""
        self.broken = False
        self.graph_folders = []
        self.wrong_forms, self.milliseconds = set(), {}
        self.clock = 0.0

    @property
    def stack(self):
        return self.stacks[threading.get_ident()]

    def entry(self, name):
        def call(*arguments):
            if name not in _accepted:  # The real binding converts its arguments, then finds that there is no driver.
                with suppress(RuntimeError):
                    REAL[name](*arguments)
                _accepted.add(name)
            with self.lock:
                self.calls[name] += 1
                try:
                    if name in self.fail:
                        raise Refused(self.fail.pop(name))
                    if self.broken and "Current" not in name:
                        raise Refused(RESULT.CUDA_ERROR_ILLEGAL_ADDRESS)
                    if not self.stack and not name.startswith(NEEDS_NO_CONTEXT):
                        raise Refused(RESULT.CUDA_ERROR_INVALID_CONTEXT)
                    value = getattr(self, name)(*arguments)
                except Refused as refusal:
                    return (refusal.args[0],) if name == "cuInit" else (refusal.args[0], None)
                return (RESULT.CUDA_SUCCESS,) if value is None else (RESULT.CUDA_SUCCESS, value)

        return call

    def new(self, thing):
        handle = next(self.numbers)
        self.live[handle] = thing
        return handle

    def destroy(self, handle):
        del self.live[handle]

    def stream(self, handle):
        return self.default_stream if handle == LEGACY else self.live[handle]

    def allocate(self, size, gpu=0, context=PRIMARY, host=False):
        memory = np.full(size, 0xAB, np.uint8)
        self.blocks[memory.ctypes.data] = SimpleNamespace(memory=memory, gpu=gpu, context=context, host=host)
        return memory.ctypes.data

    def block(self, address):
        return next((b for start, b in list(self.blocks.items()) if 0 <= address - start < b.memory.size), None)

    def view(self, address, size):
        block = self.block(address)
        start = address - block.memory.ctypes.data
        assert start + size <= block.memory.size, "out of bounds"
        return block.memory[start : start + size]

    def rows(self, address, pitch, height, width):
        size = (height - 1) * pitch + width
        pageable = self.block(address) is None
        flat = (
            np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
            if pageable
            else self.view(address, size)
        )
        assert pitch >= width
        return np.lib.stride_tricks.as_strided(flat, (height, width), (pitch, 1))

    def transfer(self, direction, target, source, size, stream):
        host = source if direction == "up" else target
        assert self.block(host).host, "an asynchronous copy needs pinned memory"
        self.copied[direction] += size
        self.stream(stream).add(lambda: np.copyto(self.view(target, size), self.view(source, size)))

    def cuInit(self, flags): ...

    def cuCtxSynchronize(self): ...

    def cuCtxGetCurrent(self):
        return driver.CUcontext(self.stack[-1] if self.stack else 0)

    def cuCtxGetDevice(self):
        return driver.CUdevice(0)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    def cuCtxPopCurrent(self):
        return driver.CUcontext(self.stack.pop())

    def cuDeviceGetCount(self):
        return 2

    def cuDeviceGet(self, index):
        return driver.CUdevice(index)

    def cuDeviceGetName(self, length, device):
        return b"Fake GPU".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, device):
        return 8 if attribute.name.endswith("MAJOR") else 9

    def cuDriverGetVersion(self):
        return 13000

    def cuDevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(PRIMARY + int(device))

    def cuDevicePrimaryCtxRelease(self, device): ...

    def cuMemAlloc(self, size):
        return driver.CUdeviceptr(self.allocate(size, context=self.stack[-1]))

    def cuMemHostAlloc(self, size, flags):
        return self.allocate(size, host=True)

    def cuMemFree(self, address):
        del self.blocks[address]

    cuMemFreeHost = cuMemFree
    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload = destroy

    def cuPointerGetAttribute(self, attribute, address):
        if (block := self.block(address)) is None:
            raise Refused(RESULT.CUDA_ERROR_INVALID_VALUE)
        return driver.CUcontext(block.context) if attribute == ATTRIBUTE.CU_POINTER_ATTRIBUTE_CONTEXT else block.gpu

    def cuStreamCreate(self, flags):
        return driver.CUstream(self.new(Stream(self.stack[-1])))

    def cuStreamGetCtx(self, stream):
        return driver.CUcontext(self.stream(stream).context or self.stack[-1])

    def cuStreamSynchronize(self, stream):
        self.stream(stream).run()

    def cuEventCreate(self, flags):
        return driver.CUevent(self.new(SimpleNamespace()))

    def cuEventRecord(self, event, stream):
        event, stream = self.live[event], self.stream(stream)
        stream.add(lambda: setattr(event, "time", self.clock))
        event.place = (stream, len(stream.work))

    def cuStreamWaitEvent(self, stream, event, flags):
        source, until = self.live[event].place
        self.stream(stream).add(lambda: source.run(until))

    def cuEventSynchronize(self, event):
        source, until = self.live[event].place
        source.run(until)

    def cuEventElapsedTime(self, start, end):
        return self.live[end].time - self.live[start].time

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.transfer("up", target, source, size, stream)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.transfer("down", target, source, size, stream)

    def cuMemcpy3DAsync(self, copy, stream):
        assert copy.Depth == 1
        target = self.rows(int(copy.dstDevice), copy.dstPitch, copy.Height, copy.WidthInBytes)
        source = self.rows(int(copy.srcDevice), copy.srcPitch, copy.Height, copy.WidthInBytes)
        self.stream(stream).add(lambda: np.copyto(target, source))

    def cuMemsetD8Async(self, address, value, size, stream):
        self.stream(stream).add(lambda: self.view(address, size).fill(value))

    def cuModuleLoadData(self, image):
        return driver.CUmodule(self.new(image))

    def cuModuleGetFunction(self, module, name):
        assert b".entry " + name in self.live[module]
        return driver.CUfunction(1)

    def cuLaunchKernel(self, kernel, blocks, y, z, threads, block_y, block_z, shared, stream, arguments, extra):
        address, count = arguments[0]
        pixels = self.view(address, 3 * min(count, blocks * threads)).reshape(-1, 3)
        self.stream(stream).add(lambda: np.copyto(pixels, pixels[:, ::-1].copy()))

    def cuStreamBeginCapture(self, stream, mode):
        self.stream(stream).capture = []

    def cuStreamEndCapture(self, stream):
        steps, self.stream(stream).capture = self.stream(stream).capture, None
        return driver.CUgraph(self.new(steps))

    def cuGraphInstantiate(self, graph, flags):
        return driver.CUgraphExec(self.new(self.live[graph]))

    def cuGraphLaunch(self, graph, stream):
        for step in self.live[graph]:
            self.stream(stream).add(step)

    def network(self, path):
        """What queues one run of an ONNX graph on a stream."""
        session = import_onnxruntime().InferenceSession(path, session_options(), [CPU])
        shape = session.get_inputs()[0].shape
        form = "hybrid" if path.stem == "model" else path.stem.rpartition("-")[2]
        seen = {}

        def step(image, output):
            pixels = self.view(image, int(np.prod(shape)))
            if pixels.tobytes() not in seen:  # Timing runs repeat one input.
                seen.clear()
                seen[pixels.tobytes()] = session.run(None, {"image": pixels.reshape(shape)})[0]
            result = seen[pixels.tobytes()] * np.float32(0.5 if form in self.wrong_forms else 1)
            self.view(output, result.nbytes).view(np.float32)[:] = result.ravel()
            self.clock += self.milliseconds.get(form, 5)

        def queue(image, output, stream):
            with self.lock:
                self.stream(stream).add(lambda: step(image, output))

        return queue

    def array(self, values, spare=0, **place):
        """A copy in device memory with `spare` bytes after each row, as PyCUDA or CuPy would present it."""
        row = values[0].nbytes
        address = self.allocate(len(values) * (row + spare), **place)
        rows = self.rows(address, row + spare, len(values), row)
        rows[:] = np.ascontiguousarray(values).view(np.uint8).reshape(len(values), row)
        strides = (row + spare, *np.ascontiguousarray(values).strides[1:])
        face = {"shape": values.shape, "typestr": values.dtype.str, "data": (address, False), "strides": strides}
        content = np.lib.stride_tricks.as_strided(rows.view(values.dtype), values.shape, strides)
        return SimpleNamespace(__cuda_array_interface__=face | {"version": 3}, content=content, address=address)


class Context:
    def __init__(self, queue):
        self._queue, self._addresses = queue, {}

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def is_stream_capturable(self, stream):
        return True

    def execute_async_v3(self, stream):
        self._queue(self._addresses["image"], self._addresses["probability"], stream)
        return True


class Engine:
    def __init__(self, queue):
        self._queue = queue

    def create_execution_context(self):
        return Context(self._queue)


def install(monkeypatch):
    gpu = FakeGpu()
    for name in dir(FakeGpu):
        if name.startswith("cu"):
            monkeypatch.setattr(driver, name, gpu.entry(name))  # Fails if the real module has no such name.

    class Runtime:
        def __init__(self, logger): ...

        def deserialize_cuda_engine(self, plan):
            name = re.search(rb"(model|\d+x\d+-b\d+-\w+-\w+)\.onnx", plan)[0].decode()
            return Engine(gpu.network(next(p for f in gpu.graph_folders if (p := Path(f, name)).exists())))

    for fake, real in ((Runtime, "Runtime"), (Engine, "ICudaEngine"), (Context, "IExecutionContext")):
        assert {name for name in vars(fake) if name[0] != "_"} <= set(dir(getattr(REAL_TENSORRT, real)))
    monkeypatch.setattr(tensorrt_rtx, "Runtime", Runtime)
    return gpu
