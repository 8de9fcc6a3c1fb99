"""What the runtime asks of a back end."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Form, Graph
from imlvit_deploy.cuda.arrays import DeviceArray
from imlvit_deploy.errors import BackendError, ImlVitError, InputError
from imlvit_deploy.model.config import Precision
from imlvit_deploy.system.environment import processor


@contextmanager
def as_backend_error(doing: str) -> Iterator[None]:
    """Bring another library's exceptions into this package's family."""
    try:
        yield
    except ImlVitError:
        raise
    except Exception as error:
        raise BackendError(f"{doing} failed: {str(error).strip() or type(error).__name__}") from error


class Session(ABC):
    """One loaded graph. Any thread may call it."""

    @abstractmethod
    def run(self, images: Sequence[np.ndarray | DeviceArray]) -> list[np.ndarray]:
        """Fresh probabilities, at its own size, for each of up to a batch of images."""

    @abstractmethod
    def time_compute(self) -> float:
        """Seconds that the graph alone takes, without copies."""

    def enqueue(self, image: DeviceArray, output: DeviceArray, stream: int) -> None:
        refuse_device_memory("this back end")

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    name: str
    version: str
    hardware: str
    device = "cpu"
    runs_in_flight = 1
    forms: tuple[Form, ...]
    """The attention forms to choose from."""
    on_gpu = False

    def accept_device_memory(self) -> None:
        refuse_device_memory(self.name)

    def download(self, image: DeviceArray) -> np.ndarray:
        refuse_device_memory(self.name)

    def graph_precision(self, bundle: Bundle) -> Precision:
        return bundle.manifest.precision

    def precision(self, bundle: Bundle) -> Precision:
        """What it computes in."""
        return self.graph_precision(bundle)

    @abstractmethod
    def load(self, bundle: Bundle, graph: Graph) -> Session: ...

    def engine(self, bundle: Bundle, graph: Graph) -> tuple[Path, str] | None:
        """The file that `load` has built for this graph, and its SHA-256, if it builds one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Called after its sessions have been closed."""


def refuse_device_memory(backend: str) -> NoReturn:
    raise InputError(f"This is GPU memory, but {backend} runs on the CPU. Copy it to the host, or use device='cuda'.")


class CpuBackend(Backend):
    """Runs one graph at a time, as each uses every thread it is given, and in fp32, as CPUs are slow at fp16."""

    def __init__(self, name: str, threads: int | None) -> None:
        self.name, self.threads, self.hardware = name, threads, processor()
        self.lock = threading.Lock()
        self.last: CpuSession | None = None

    def graph_precision(self, bundle: Bundle) -> Precision:
        return "fp32"


class CpuSession(Session):
    def __init__(
        self, backend: CpuBackend, graph: Graph, infer: Callable[[np.ndarray], Any], rest: Callable[[], Any]
    ) -> None:
        """`infer` returns a fresh array. `rest` frees working memory, which only the graph in use needs."""
        self.backend, self.infer, self.rest = backend, infer, rest
        self.input = np.zeros((1, *graph.size, 3), np.uint8)

    def run(self, images: Sequence[np.ndarray | DeviceArray]) -> list[np.ndarray]:
        (image,) = images
        if isinstance(image, DeviceArray):
            refuse_device_memory(self.backend.name)
        height, width, _ = image.shape
        with self.backend.lock:
            if image.shape == self.input.shape[1:] and image.flags.c_contiguous:
                return [self._infer(image[None])[0]]
            canvas = self.input[0]
            canvas[:height, :width], canvas[:height, width:], canvas[height:] = image, 0, 0
            return [np.ascontiguousarray(self._infer(self.input)[0, :height, :width])]

    def time_compute(self) -> float:
        with self.backend.lock:
            start = time.perf_counter()
            self._infer(self.input)
            return time.perf_counter() - start

    def _infer(self, canvas: np.ndarray) -> np.ndarray:
        if self.backend.last not in (None, self):
            self.backend.last.rest()
        self.backend.last = self
        return self.infer(canvas)

    def close(self) -> None:
        with self.backend.lock:
            if self.backend.last is self:
                self.backend.last = None
            del self.infer, self.rest
