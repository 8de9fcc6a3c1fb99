"""What the runtime asks of a back end. `cpu` and `gpu` hold what back ends on each kind of device have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph, Recipe
from imlvit_deploy.cuda.arrays import DeviceArray
from imlvit_deploy.errors import BackendError, ImlVitError


@contextmanager
def as_backend_error(doing: str) -> Iterator[None]:
    """Bring another library's exceptions into this package's family."""
    try:
        yield
    except ImlVitError:
        raise
    except Exception as error:
        raise BackendError(f"{doing} failed: {str(error).strip() or type(error).__name__}") from error


@dataclass(frozen=True)
class Options:
    gpu: int | None = None
    """The GPU's index. Left out, it is the one whose context is current, or else the first."""
    threads: int | None = None


class Output(NamedTuple):
    probability: np.ndarray
    logits: np.ndarray | None


class Timing(NamedTuple):
    """Seconds. On a CPU the upload and the download are the copies onto the graph's canvas and off it."""

    upload: float
    compute: float
    download: float


class Session(ABC):
    """One loaded graph. Any thread may call it."""

    @abstractmethod
    def run(self, images: Sequence[np.ndarray | DeviceArray]) -> list[np.ndarray]:
        """Fresh probabilities, at its own size, for each of up to a batch of images."""

    @abstractmethod
    def run_with_logits(self, images: Sequence[np.ndarray]) -> list[Output]:
        """For the gate, while no other thread has the session."""

    @abstractmethod
    def enqueue(self, image: DeviceArray, output: DeviceArray, stream: int) -> None:
        """Run on a caller's GPU memory, in the order of the caller's stream, without waiting."""

    @abstractmethod
    def time_steps(self, images: Sequence[np.ndarray]) -> Timing: ...

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    name: str
    options: Options
    version: str
    hardware: str
    device: str
    """"cpu" or "cuda:N"."""
    forms: tuple[tuple[str, ...], ...]
    """Rounds of attention forms. The fastest of a round that passes is used; if none does, the next round is tried."""
    runs_in_flight = 1
    """How many calls to `run` it takes to keep it busy."""
    runs_batches = False
    tries_in_a_child = False
    """Whether a graph can fault in a way that would end the process, so that its first run belongs in another."""

    @classmethod
    @abstractmethod
    def check_available(cls, name: str, options: Options) -> None:
        """Raises MissingExtraError, NoGpuError or UnsuitedError, quickly, where it can't be used."""

    @abstractmethod
    def __init__(self, name: str, options: Options) -> None: ...

    @abstractmethod
    def precisions(self, bundle: Bundle, wanted: str) -> Sequence[str]:
        """What it can compute in when this precision is wanted, fastest first."""

    def candidates(self, bundle: Bundle, wanted: str) -> list[list[Recipe]]:
        """Rounds of recipes that the bundle has and this back end can run."""
        present = bundle.graphs(bundle.sizes[-1])
        rounds = [
            [Recipe(precision, form) for form in forms if (precision, form) in present and self.suits(bundle, form)]
            for precision in self.precisions(bundle, wanted)
            for forms in self.forms
        ]
        return [recipes for recipes in rounds if recipes]

    def suits(self, bundle: Bundle, form: str) -> bool:
        return True

    @abstractmethod
    def load(self, bundle: Bundle, graph: Graph) -> Session:
        """The session must not read the bundle's files once this has returned, nor keep them mapped."""

    def built(self, bundle: Bundle, graph: Graph) -> str | None:
        """A name for what `load` has built for this graph, or None if it would have to build first."""
        return ""

    def discard(self, bundle: Bundle, stages: set[str]) -> None:  # noqa: B027
        """Delete what `load` has built for the stages with these keys."""

    @abstractmethod
    def accept_device_memory(self) -> None:
        """Raises InputError unless it takes images in GPU memory."""

    @abstractmethod
    def download(self, image: DeviceArray) -> np.ndarray:
        """A caller's GPU image as RGB on the host, for the resizing that only the host does."""

    @abstractmethod
    def close(self) -> None:
        """Called after its sessions have been closed."""
