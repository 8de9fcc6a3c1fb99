"""The things that can be timed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

import numpy as np

from imlvit_deploy.backends.base import Session
from imlvit_deploy.model.config import THRESHOLD

Images = Sequence[np.ndarray]


class Runner(ABC):
    precision: str
    device: str

    @abstractmethod
    def predict(self, images: Images) -> list[np.ndarray]:
        """Probabilities on the host for a batch of images of one size."""

    def load(self, images: Images) -> None:  # noqa: B027
        """Finish whatever loading waits for the first image."""

    def latency(self, images: Images) -> float:
        """Seconds from arrays to masks."""
        start = time.perf_counter()
        for probability in self.predict(images):
            np.greater(probability, THRESHOLD)
        return time.perf_counter() - start

    def throughput(self, image: np.ndarray, count: int) -> float | None:
        """Images a second by the wall clock, if it has a way of running many that differs from one at a time."""
        return None


class RuntimeRunner(Runner):
    def __init__(self, bundle: Path, backend: str, device: str = "auto", threads: int | None = None) -> None:
        from imlvit_deploy.runtime.runtime import Runtime

        self.runtime = Runtime(bundle, backend, device=device, threads=threads, allow_standin=True)
        self.precision, self.device = self.runtime.precision, self.runtime.device

    def session(self, images: Images) -> Session:
        return self.runtime.graphs.session(self.runtime.bundle.size_for(*images[0].shape[:2]), len(images))

    def predict(self, images: Images) -> list[np.ndarray]:
        results = self.runtime.predict_many(images) if len(images) > 1 else [self.runtime.predict(images[0])]
        return [result.probability for result in results]

    def load(self, images: Images) -> None:
        self.session(images)

    def sample(self, images: Images) -> tuple[float, float]:
        """Seconds to compute alone, and from arrays to masks."""
        return self.session(images).time_compute(), self.latency(images)

    def throughput(self, image: np.ndarray, count: int) -> float:
        start = time.perf_counter()
        masks = sum(result.mask.size > 0 for result in self.runtime.predict_many(repeat(image, count)))
        return masks / (time.perf_counter() - start)


class ReferenceRunner(Runner):
    """The plain model in eager PyTorch."""

    precision = "fp32"

    def __init__(self, bundle: Path, device: str, threads: int | None = None) -> None:
        import torch

        from imlvit_deploy.bundle.folder import Bundle
        from imlvit_deploy.runtime.reference import Reference

        torch.set_num_threads(threads or torch.get_num_threads())
        self.reference = Reference(Bundle(bundle), device)
        self.device = self.reference.device
        self.marks: list[float] = []

        def mark(*_: object) -> None:
            if self.device != "cpu":
                torch.cuda.synchronize(self.device)
            self.marks.append(time.perf_counter())

        self.reference.model.register_forward_pre_hook(mark)
        self.reference.model.register_forward_hook(mark)

    def predict(self, images: Images) -> list[np.ndarray]:
        return [self.reference.predict(image).probability for image in images]

    def sample(self, images: Images) -> tuple[float, float]:
        """Seconds to compute alone, and from arrays to masks."""
        total = self.latency(images)
        return self.marks[-1] - self.marks[-2], total
