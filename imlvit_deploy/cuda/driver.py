"""The CUDA driver through `cuda-bindings`, with every return code checked. Handles are plain integers."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from imlvit_deploy.cuda.arrays import DeviceArray
from imlvit_deploy.errors import BackendError, InputError

STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2


class NoGpuError(BackendError):
    """There is no GPU to use, as opposed to a GPU that a back end can't use."""


class Cuda:
    """One GPU, in the calling thread's context if that is on it, and otherwise in the primary one."""

    def __init__(self, index: int | None = None) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise NoGpuError("cuda-bindings is missing: pip install 'cuda-bindings>=13,<14'") from None
        self.driver: Any = driver
        self.context = 0
        self.fatal: str | None = None
        try:
            (status,) = driver.cuInit(0)
        except RuntimeError:
            raise NoGpuError("No NVIDIA driver was found. Install one for CUDA 13 (580 or later).") from None
        if status != driver.CUresult.CUDA_SUCCESS:
            raise NoGpuError(f"The NVIDIA driver has no usable GPU ({status.name}). Check with nvidia-smi.")
        current = int(self.call("cuCtxGetCurrent"))
        own = int(self.call("cuCtxGetDevice")) if current else None
        self.index = (own or 0) if index is None else index
        if self.index >= (count := self.call("cuDeviceGetCount")):
            raise BackendError(f"There is no GPU {self.index}: CUDA sees {count}.")
        device = self.call("cuDeviceGet", self.index)
        self.name = self.call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode().strip()
        attribute = driver.CUdevice_attribute
        major = self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self.call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.architecture = f"sm{major}{minor}"
        self.driver_version = self.call("cuDriverGetVersion")
        # Held for the life of the process, as CUDA's own runtime holds it: other libraries share it.
        primary = int(self.call("cuDevicePrimaryCtxRetain", device))
        self.context = current if own == self.index else primary
        self.primary = self.context == primary
        if not self.primary:
            self.call("cuDevicePrimaryCtxRelease", device)

    def call(self, function: str, *arguments: Any) -> Any:
        status, *values = getattr(self.driver, function)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            raise self.failure(f"{function} returned {status.name}")
        return values[0] if len(values) == 1 else values

    def failure(self, cause: str) -> BackendError:
        """An error that says whether the GPU can still be used. After a fault in a kernel, every call fails."""
        if not self.context:
            return BackendError(f"{cause}.")
        if self.driver.cuCtxSynchronize()[0] != self.driver.CUresult.CUDA_SUCCESS:
            self.fatal = self.fatal or f"{cause}. CUDA can't recover from this: restart the process."
            return BackendError(self.fatal)
        advice = "free some GPU memory and try again" if "memory" in cause.lower() else "the call can be repeated"
        return BackendError(f"{cause}. The GPU is still usable: {advice}.")

    def require_primary_context(self, backend: str) -> None:
        if not self.primary:
            raise BackendError(
                f"{backend} runs only in CUDA's primary context, and another is current. "
                "Use pycuda.autoprimaryctx rather than pycuda.autoinit, or a TensorRT back end."
            )

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current, and leave the thread's as it was."""
        if self.fatal:
            raise BackendError(self.fatal)
        self.call("cuCtxPushCurrent", self.context)
        try:
            yield
        except (BackendError, InputError):
            raise
        except RuntimeError as error:  # From a library that called CUDA itself.
            raise self.failure(str(error).strip().rstrip(".")) from error
        finally:
            self.call("cuCtxPopCurrent")

    def own(self, resources: ExitStack, create: str, destroy: str, *arguments: Any) -> int:
        handle = int(self.call(create, *arguments))
        resources.callback(self.call, destroy, handle)
        return handle

    def memory(self, resources: ExitStack, size: int) -> int:
        return self.own(resources, "cuMemAlloc", "cuMemFree", size)

    def pinned(self, resources: ExitStack, size: int) -> np.ndarray:
        address = self.own(resources, "cuMemHostAlloc", "cuMemFreeHost", size, 0)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def stream(self, resources: ExitStack) -> int:
        return self.own(resources, "cuStreamCreate", "cuStreamDestroy", STREAM_NON_BLOCKING)

    def event(self, resources: ExitStack, timing: bool = False) -> int:
        return self.own(resources, "cuEventCreate", "cuEventDestroy", 0 if timing else EVENT_DISABLE_TIMING)

    def capture(self, resources: ExitStack, stream: int, work: Callable[[], None]) -> int:
        """Record what `work` queues on the stream as a CUDA graph."""
        self.call("cuStreamBeginCapture", stream, self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        finally:
            graph = self.own(resources, "cuStreamEndCapture", "cuGraphDestroy", stream)
        return self.own(resources, "cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, like: DeviceArray, stream: int
    ) -> None:
        """As a 3-D copy of one layer: the 2-D one may refuse pitches that CUDA did not choose itself."""
        copy = self.driver.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = self.driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.dstPitch, copy.srcDevice, copy.srcPitch = target, target_pitch, source, source_pitch
        copy.Height = copy.srcHeight = copy.dstHeight = like.shape[0]
        copy.Depth, copy.WidthInBytes = 1, like.row_bytes
        self.call("cuMemcpy3DAsync", copy, stream)

    def check_callers(self, array: DeviceArray) -> None:
        """Refuse memory or a stream that this context can't use, before it becomes a fault that ends the process."""
        attribute = self.driver.CUpointer_attribute
        success = self.driver.CUresult.CUDA_SUCCESS
        for address in (array.pointer, array.pointer + (array.shape[0] - 1) * array.pitch + array.row_bytes - 1):
            status, gpu = self.driver.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
            if status != success:
                raise InputError(f"{address:#x} is not GPU memory ({status.name}). Check the pointer, size and pitch.")
            if gpu != self.index:
                raise InputError(f"This memory is on GPU {gpu}, but the runtime is on GPU {self.index}.")
        status, owner = self.driver.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_CONTEXT, array.pointer)
        # Memory from a pool, or mapped by hand, belongs to no context.
        contexts = {int(owner) if status == success else 0, int(self.call("cuStreamGetCtx", array.stream))}
        if contexts - {0, self.context}:
            raise InputError("This memory or stream is from another CUDA context. Create the Runtime inside that one.")
