"""Moving images through a graph on a GPU, written once for every GPU back end.

A graph reads and writes fixed buffers on the back end's one compute stream. Callers' streams, and the staging slots'
streams for host images, hand work to it and take results from it with events, so copies overlap the computing.
"""

import queue
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from imlvit_deploy.backends.base import Backend, Session
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.cuda.arrays import DeviceArray, from_pointer
from imlvit_deploy.cuda.bgr import ChannelSwap
from imlvit_deploy.cuda.driver import Cuda
from imlvit_deploy.errors import BackendError

SLOTS = 3  # One uploading, one computing, one downloading.
IMAGE_BYTES, PROBABILITY_BYTES = 3, 4


def release(cuda: Cuda, resources: ExitStack, stream: int) -> None:
    """Free what a context that still works holds. One that has failed or been destroyed has nothing left to free."""
    with suppress(BackendError), cuda.current(), resources:
        cuda.call("cuStreamSynchronize", stream)


class GpuBackend(Backend):
    on_gpu = True
    runs_in_flight = SLOTS

    def __init__(self, name: str, version: str, cuda: Cuda) -> None:
        self.name, self.version, self.cuda = name, version, cuda
        self.device = f"cuda:{cuda.index}"
        self.hardware = f"{cuda.name} ({cuda.architecture}, CUDA {cuda.driver_version})"
        self.lock = threading.Lock()
        with cuda.current(), ExitStack() as resources:
            self.stream = cuda.stream(resources)
            self.handover = cuda.event(resources)
            self.swap_channels = ChannelSwap(cuda, resources)
            self.resources = resources.pop_all()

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
    host: np.ndarray
    device: int


class GpuSession(Session):
    input: int
    output: int

    def __init__(self, backend: GpuBackend, bundle: Bundle, graph: Graph) -> None:
        self.backend, self.cuda, self.graph = backend, backend.cuda, graph
        self.pixels = graph.height * graph.width
        self.resources = ExitStack()
        self.slots: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        try:
            with self.cuda.current():
                size = graph.batch * self.pixels * PROBABILITY_BYTES
                for _ in range(SLOTS):
                    stream, host = self.cuda.stream(self.resources), self.cuda.pinned(self.resources, size)
                    self.slots.put(Slot(stream, host, self.cuda.memory(self.resources, size)))
                self.clock = [self.cuda.event(self.resources, timing=True) for _ in range(2)]
                self.prepare(bundle)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def prepare(self, bundle: Bundle) -> None:
        """Load the graph and set `input` and `output`. Whatever it holds goes into `resources`."""

    @abstractmethod
    def launch(self) -> None:
        """Queue the graph on the back end's stream."""

    def allocate_ends(self) -> tuple[int, int]:
        pixels = self.graph.batch * self.pixels
        return self.cuda.memory(self.resources, pixels * IMAGE_BYTES), self.cuda.memory(
            self.resources, pixels * PROBABILITY_BYTES
        )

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
            cuda.call("cuStreamSynchronize", slot.stream)
            return [result.copy() for result in results]

    def time_compute(self) -> float:
        start, end = self.clock
        with self.cuda.current(), self.backend.lock:
            self.cuda.call("cuEventRecord", start, self.backend.stream)
            self.launch()
            self.cuda.call("cuEventRecord", end, self.backend.stream)
            self.cuda.call("cuEventSynchronize", end)
            return self.cuda.call("cuEventElapsedTime", start, end) / 1000

    def close(self) -> None:
        release(self.cuda, self.resources, self.backend.stream)
