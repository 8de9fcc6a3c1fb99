"""One number for ranking images. benchmarks/score.py compares it with the other candidates."""

import numpy as np

from imlvit_deploy.images.bands import bands
from imlvit_deploy.system.environment import opencv

SCORE_SIDE = 4
"""The model gives one logit for each square of this side, so it is the smallest edit that it can mark."""


def strongest_square(probability: np.ndarray, side: int = SCORE_SIDE) -> float:
    """The highest mean probability of any square of `side` pixels. A narrower image narrows the square."""
    cv2 = opencv()
    height, width = probability.shape
    down, along = min(side, height), min(side, width)
    strongest = []
    for tops in bands(height - down + 1, width):
        rows = probability[tops.start : tops.stop + down - 1]
        means = cv2.blur(rows, (along, down), anchor=(0, 0))  # Each square's mean lands on its top left pixel.
        strongest.append(means[: len(rows) - down + 1, : width - along + 1].max())
    return float(np.clip(max(strongest), 0, 1))
