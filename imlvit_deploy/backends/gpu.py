"""Moving images through a graph on a GPU, written once for every GPU back end.

A graph reads and writes fixed buffers on the back end's one compute stream. Callers' streams, and the staging slots'
streams for host images, hand work to it and take results from it with events, so copies overlap the computing.
"""

import queue
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from imlvit_deploy.backends.base import Backend, Options, Output, Session, Timing
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.bundle.precisions import PRECISIONS
from imlvit_deploy.cuda.arrays import DeviceArray, from_pointer
from imlvit_deploy.cuda.bgr import ChannelSwap
from imlvit_deploy.cuda.driver import Cuda, UnsuitedError
from imlvit_deploy.errors import BackendError

SLOTS = 3  # One uploading, one computing, one downloading.
SHARED_COMPUTE_MODE = 0
IMAGE_BYTES, PROBABILITY_BYTES = 3, 4


def release(cuda: Cuda, resources: ExitStack, stream: int) -> None:
    """Free what a context that still works holds. One that has failed or been destroyed has nothing left to free."""
    with suppress(BackendError), cuda.current(), resources:
        cuda.call("cuStreamSynchronize", stream)


class GpuBackend(Backend):
    runs_in_flight = SLOTS
    runs_batches = True
    runs_int8 = False

    @classmethod
    def check_available(cls, name: str, options: Options) -> None:
        cls.check_gpu(name, Cuda(options.gpu))  # The GPU first: a machine with none should not wait for torch to load.

    @classmethod
    @abstractmethod
    def check_gpu(cls, name: str, cuda: Cuda) -> None:
        """`check_available`, once there is known to be a GPU."""

    def __init__(self, name: str, options: Options) -> None:
        self.cuda = cuda = Cuda(options.gpu)
        self.name, self.options = name, replace(options, gpu=cuda.index)
        self.device = f"cuda:{cuda.index}"
        self.hardware = f"{cuda.name} ({cuda.architecture}, CUDA {cuda.driver_version})"
        # A GPU in exclusive mode admits no second process.
        self.tries_in_a_child = cuda.attribute("COMPUTE_MODE") == SHARED_COMPUTE_MODE
        self.lock = threading.Lock()
        self._activations = (0, 0)
        with cuda.current(), ExitStack() as resources:
            self.stream = cuda.stream(resources)
            self.handover = cuda.event(resources)
            self.swap_channels = ChannelSwap(cuda, resources)
            self.resources = resources.pop_all()

    def precisions(self, bundle: Bundle, wanted: str) -> Sequence[str]:
        if self.cuda.capability < (oldest := PRECISIONS[wanted].oldest_gpu):
            raise UnsuitedError(
                f"{wanted} needs an sm{oldest} GPU or later, and this one is {self.cuda.architecture}. Export fp16."
            )
        if PRECISIONS[wanted].int8 and not self.runs_int8:
            raise UnsuitedError(f"On a GPU only TensorRT runs int8 bundles, not {self.name}. Export fp16 for it.")
        return [wanted]

    def activations(self, size: int) -> int:
        """The one buffer that every graph works in, as they run one at a time. The largest graph is loaded first."""
        if size > self._activations[1]:  # Graphs that were captured with the smaller one keep it.
            self._activations = self.cuda.memory(self.resources, size), size
        return self._activations[0]

    def order(self, first: int, then: int) -> None:
        """Make one stream wait for what is queued on another. Call it with the lock held."""
        self.cuda.call("cuEventRecord", self.handover, first)
        self.cuda.call("cuStreamWaitEvent", then, self.handover, 0)

    def accept_device_memory(self) -> None:
        pass

    def download(self, image: DeviceArray) -> np.ndarray:
        """A caller's GPU image as RGB on the host, for the resizing that only the host does."""
        pixels = np.empty(image.shape, np.uint8)
        with self.cuda.current():
            self.cuda.check_callers(image)
            self.cuda.copy_rows(pixels.ctypes.data, image.row_bytes, image.pointer, image.pitch, image, image.stream)
            self.cuda.call("cuStreamSynchronize", image.stream)
        return pixels[..., ::-1] if image.bgr else pixels

    def close(self) -> None:
        release(self.cuda, self.resources, self.stream)


@dataclass
class Slot:
    """Staging for one batch. Each image's pixels, and later its probabilities, lie packed at the start of its share."""

    stream: int
    done: int
    host: np.ndarray
    device: int


class GpuSession(Session):
    input: int
    output: int
    logits: int

    def __init__(self, backend: GpuBackend, bundle: Bundle, graph: Graph) -> None:
        self.backend, self.cuda, self.graph = backend, backend.cuda, graph
        self.pixels = graph.height * graph.width
        self.resources = ExitStack()
        self.slots: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        try:
            with self.cuda.current():
                size = graph.batch * self.pixels * PROBABILITY_BYTES
                for _ in range(SLOTS):
                    stream, done = self.cuda.stream(self.resources), self.cuda.event(self.resources)
                    host, device = self.cuda.pinned(self.resources, size), self.cuda.memory(self.resources, size)
                    self.slots.put(Slot(stream, done, host, device))
                self.clock = [self.cuda.event(self.resources, timing=True) for _ in range(2)]
                self.prepare(bundle)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def prepare(self, bundle: Bundle) -> None:
        """Load the graph and set `input`, `output` and `logits`. Whatever it holds goes into `resources`."""

    @abstractmethod
    def launch(self) -> None:
        """Queue the graph on the back end's stream."""

    def drop(self, *attributes: str) -> None:
        """Let go of other libraries' objects, in this order, while the context is current."""
        for name in attributes:
            vars(self).pop(name, None)

    def enqueue(self, image: DeviceArray, output: DeviceArray, stream: int) -> None:
        """Run on a caller's memory, in the order of the caller's stream, without waiting."""
        with self.cuda.current():
            self.cuda.check_callers(image)
            self.cuda.check_callers(output)
            self._queue([image], [output], stream)

    def _queue(self, images: Sequence[DeviceArray], outputs: Sequence[DeviceArray], stream: int) -> None:
        cuda, compute, width = self.cuda, self.backend.stream, self.graph.width
        with self.backend.lock:
            for producer in {stream, *(array.stream for array in (*images, *outputs))}:
                self.backend.order(producer, compute)
            for index, image in enumerate(images):
                canvas = self.input + index * self.pixels * IMAGE_BYTES
                if image.shape[:2] != self.graph.size:
                    cuda.call("cuMemsetD8Async", canvas, 0, self.pixels * IMAGE_BYTES, compute)
                cuda.copy_rows(canvas, width * IMAGE_BYTES, image.pointer, image.pitch, image, compute)
                if image.bgr:
                    self.backend.swap_channels(canvas, image.shape[0] * width, compute)
            self.launch()
            for index, output in enumerate(outputs):
                result = self.output + index * self.pixels * PROBABILITY_BYTES
                cuda.copy_rows(output.pointer, output.pitch, result, width * PROBABILITY_BYTES, output, compute)
            self.backend.order(compute, stream)

    @contextmanager
    def _slot(self) -> Iterator[Slot]:
        slot = self.slots.get()
        try:
            yield slot
        except BaseException:  # Work that was left queued would write into the slot under its next user.
            for stream in (self.backend.stream, slot.stream):
                with suppress(BackendError), self.backend.lock:
                    self.cuda.call("cuStreamSynchronize", stream)
            raise
        finally:
            self.slots.put(slot)

    def run(self, images: Sequence[np.ndarray | DeviceArray]) -> list[np.ndarray]:
        cuda = self.cuda
        with cuda.current(), self._slot() as slot:
            inputs, outputs, results = [], [], []
            for index, image in enumerate(images):
                height, width, _ = image.shape
                start = index * self.pixels * PROBABILITY_BYTES
                host, device = slot.host[start:], slot.device + start
                if isinstance(image, DeviceArray):
                    cuda.check_callers(image)
                    inputs.append(image)
                else:
                    host[: image.size].reshape(image.shape)[:] = image
                    cuda.call("cuMemcpyHtoDAsync", device, host.ctypes.data, image.size, slot.stream)
                    inputs.append(from_pointer(device, image.shape, np.uint8, None, slot.stream))
                outputs.append(from_pointer(device, (height, width), np.float32, None, slot.stream))
                results.append(host.view(np.float32)[: height * width].reshape(height, width))
            self._queue(inputs, outputs, slot.stream)
            for output, result in zip(outputs, results, strict=True):
                cuda.call("cuMemcpyDtoHAsync", result.ctypes.data, output.pointer, result.nbytes, slot.stream)
            cuda.call("cuEventRecord", slot.done, slot.stream)
            cuda.call("cuEventSynchronize", slot.done)
            return [result.copy() for result in results]

    def run_with_logits(self, images: Sequence[np.ndarray]) -> list[Output]:
        probabilities = self.run(images)
        if self.graph.logits is None:
            return [Output(probability, None) for probability in probabilities]
        logits = np.empty(self.graph.logits.shape, np.float32)
        with self.cuda.current():
            self.cuda.call("cuMemcpyDtoHAsync", logits.ctypes.data, self.logits, logits.nbytes, self.backend.stream)
            self.cuda.call("cuStreamSynchronize", self.backend.stream)
        return list(map(Output, probabilities, logits))

    def time_steps(self, images: Sequence[np.ndarray]) -> Timing:
        cuda, stream = self.cuda, self.backend.stream
        pixels = sum(image.shape[0] * image.shape[1] for image in images)
        with cuda.current(), self._slot() as slot, self.backend.lock:
            host = slot.host.ctypes.data
            return Timing(
                self._time(lambda: cuda.call("cuMemcpyHtoDAsync", slot.device, host, pixels * IMAGE_BYTES, stream)),
                self._time(self.launch),
                self._time(
                    lambda: cuda.call("cuMemcpyDtoHAsync", host, slot.device, pixels * PROBABILITY_BYTES, stream)
                ),
            )

    def _time(self, work: Callable[[], None]) -> float:
        start, end = self.clock
        self.cuda.call("cuEventRecord", start, self.backend.stream)
        work()
        self.cuda.call("cuEventRecord", end, self.backend.stream)
        self.cuda.call("cuEventSynchronize", end)
        return self.cuda.call("cuEventElapsedTime", start, end) / 1000

    def close(self) -> None:
        release(self.cuda, self.resources, self.backend.stream)
