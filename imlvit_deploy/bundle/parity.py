"""How far a graph's output is from the reference's, and how far it may be.

Probabilities alone make a poor judge. A confident model's are all but 0 or 1, and hide any error; a steep model's swing
on a rounding error. So a probe is judged on the logits too, moved and scaled until they are those of a typical detector
that flags a quarter of its picture, and errors in the probabilities are measured against the model's steepness.
"""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

import numpy as np

from imlvit_deploy.bundle.precisions import PRECISIONS
from imlvit_deploy.bundle.probes import Probe
from imlvit_deploy.errors import ParityError
from imlvit_deploy.images.fit import resized
from imlvit_deploy.model.config import LOGIT_STRIDE, THRESHOLD

TYPICAL_MEAN, TYPICAL_DEVIATION = -2.0, 3.0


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
    def on_probe(cls, probability: np.ndarray, logits: np.ndarray | None, probe: Probe, steepness: float) -> "Parity":
        """The worse of what the probabilities and the logits show."""
        figures = [cls.between(probability, probe.probability).allowing_for(steepness)]
        if logits is not None and probe.logits is not None:
            rows, columns = (-(-pixels // LOGIT_STRIDE) for pixels in probability.shape)
            actual, expected = logits[:rows, :columns], probe.logits[:rows, :columns]
            centre = float(expected.mean())
            figures.append(cls.between(_typical(actual, centre, steepness), _typical(expected, centre, steepness)))
        return cls.worst(figures)

    @classmethod
    def worst(cls, figures: Iterable["Parity"]) -> "Parity":
        return cls(*map(float, np.max([astuple(parity) for parity in figures], axis=0)))

    def allowing_for(self, steepness: float) -> "Parity":
        """A steeper model turns the same rounding into a larger error, but flips the same pixels."""
        scale = max(1.0, steepness)
        return Parity(self.mean / scale, self.largest / scale, self.flipped)

    def passes(self, precision: str, share: float = 1.0) -> bool:
        """Whether it is within this share of the limits. NaN never is."""
        limits = astuple(LIMITS[precision])
        return all(value <= share * limit for value, limit in zip(astuple(self), limits, strict=True))

    def enforce(self, precision: str, what: str, share: float = 1.0) -> "Parity":
        if not self.passes(precision, share):
            margin = f", of which it may use {share:.0%}" if share < 1 else ""
            raise ParityError(f"{what} misses {precision} parity: {self}. The limits are {LIMITS[precision]}{margin}.")
        return self

    def __str__(self) -> str:
        return f"mean error {self.mean:.1e}, largest {self.largest:.1e}, {self.flipped:.3%} of the mask flipped"


LIMITS = {name: Parity(*facts.limits) for name, facts in PRECISIONS.items() if facts.limits}


def _typical(logits: np.ndarray, centre: float, steepness: float) -> np.ndarray:
    """The probabilities that these logits would give in a typical detector."""
    moved = TYPICAL_MEAN + (logits - centre) / steepness
    moved = resized(moved, *(LOGIT_STRIDE * length for length in moved.shape))
    return 0.5 + 0.5 * np.tanh(moved / 2)  # The sigmoid, without overflow.
