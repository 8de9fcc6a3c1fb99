"""How far probabilities are from the reference's, and how far they may be."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

import numpy as np

from imlvit_deploy.errors import ParityError
from imlvit_deploy.model.config import THRESHOLD, Precision


@dataclass(frozen=True)
class Parity:
    mean: float
    largest: float
    flipped: float
    """The share of mask pixels that differ."""

    @classmethod
    def between(cls, actual: np.ndarray, expected: np.ndarray) -> "Parity":
        error = np.abs(actual - expected)
        flipped = (actual > THRESHOLD) != (expected > THRESHOLD)
        return cls(float(error.mean(dtype=np.float64)), float(error.max()), float(flipped.mean()))

    @classmethod
    def worst(cls, figures: Iterable["Parity"]) -> "Parity":
        return cls(*map(float, np.max([astuple(parity) for parity in figures], axis=0)))

    def passes(self, precision: Precision) -> bool:
        """NaN never does."""
        return all(value <= limit for value, limit in zip(astuple(self), astuple(LIMITS[precision]), strict=True))

    def enforce(self, precision: Precision, what: str) -> "Parity":
        if not self.passes(precision):
            raise ParityError(f"{what} misses {precision} parity: {self}. The limits are {LIMITS[precision]}.")
        return self

    def __str__(self) -> str:
        return f"mean error {self.mean:.1e}, largest {self.largest:.1e}, {self.flipped:.3%} of the mask flipped"


LIMITS: dict[Precision, Parity] = {
    "fp32": Parity(1e-4, 1e-4, 1.0),
    "fp16": Parity(3e-3, 5e-2, 0.003),
    "bf16": Parity(1.5e-2, 0.25, 0.015),
}
