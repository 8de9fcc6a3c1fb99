"""The graphs that a back end has loaded. Each is loaded, through the gate, when an image first needs it."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from imlvit_deploy.backends.base import Session
from imlvit_deploy.cuda.arrays import DeviceArray
from imlvit_deploy.errors import BackendError
from imlvit_deploy.images.flatness import flat_share
from imlvit_deploy.model.config import Size
from imlvit_deploy.runtime.gate import Gate
from imlvit_deploy.runtime.trial import load

MOST_FLAT = 0.15  # With SAM's encoder, a photo that was a fifth black just reached the fp16 limits.


class LoadedGraphs:
    def __init__(self, gate: Gate) -> None:
        self.gate, self.bundle, self.backend, self.batch = gate, gate.bundle, gate.backend, gate.batch
        self.precision = gate.precision
        self.sessions: dict[tuple[Size, int], Session] = {}
        self.exact: LoadedGraphs | None = None
        """The fp32 graphs, where these are a step down."""
        self._lock = threading.Lock()

    def start(self) -> None:
        """Show that the back end works here. A CPU's record of having done so is enough; a GPU may be busy or full."""
        graph, session = self.gate.choose(self.gate.whole, 1)
        self.precision = graph.precision
        if graph.is_a_step_down:
            self.exact = LoadedGraphs(self.gate.in_fp32())
        if session:
            self.sessions[graph.size, 1] = session
        elif self.backend.device != "cpu":
            self.session(graph.size)

    def session(self, size: Size, batch: int = 1) -> Session:
        if (size, batch) not in self.sessions:
            with self._lock:
                if (size, batch) not in self.sessions:
                    graph, session = self.gate.choose(size, batch)
                    self.sessions[size, batch] = session or load(self.backend, self.bundle, graph)
        return self.sessions[size, batch]

    def load_all(self) -> None:
        for size, batch in self.gate.shapes():
            self.session(size, batch)
        if self.exact:  # Checked now, but loaded only if it is needed, as it doubles the memory.
            self.exact.check_all()

    def check_all(self) -> None:
        for size, batch in self.gate.shapes():
            if session := self.gate.choose(size, batch)[1]:
                session.close()

    def serving(self, images: Sequence[np.ndarray | DeviceArray]) -> "LoadedGraphs":
        """Equal patches are all rounded alike, so over a large flat area bf16's errors add up instead of cancelling."""
        if self.exact and any(isinstance(image, np.ndarray) and flat_share(image) > MOST_FLAT for image in images):
            return self.exact
        return self

    def run(self, size: Size, batch: int, images: Sequence[np.ndarray | DeviceArray]) -> list[np.ndarray]:
        probabilities = self.serving(images).session(size, batch).run(images)
        if any(math.isnan(probability.max()) for probability in probabilities):
            advice = " Values probably overflowed: export with --precision bf16." if self.precision == "fp16" else ""
            raise BackendError(f"{self.backend.name} gave NaN for this image, computing in {self.precision}.{advice}")
        return probabilities

    def close(self) -> None:
        for graphs in filter(None, [self, self.exact]):
            while graphs.sessions:
                graphs.sessions.popitem()[1].close()
        self.backend.close()
