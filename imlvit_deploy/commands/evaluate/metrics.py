"""Pixel metrics for one image, and their means."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from imlvit_deploy.model.config import THRESHOLD
from imlvit_deploy.model.edges import edge_band

TAMPERED = ("f1", "iou", "auc", "edge_f1")

Scores = dict[str, Any]


def score(probability: np.ndarray, truth: np.ndarray) -> Scores:
    """An image with no tampered pixel is authentic, and has only a flagged area."""
    mask = probability > THRESHOLD
    scores: Scores = {"authentic": not truth.any(), "flagged_area": float(mask.mean())}
    if scores["authentic"]:
        return scores | dict.fromkeys(TAMPERED)
    band = edge_band(truth)
    return scores | {
        "f1": f1(mask, truth),
        "iou": np.count_nonzero(mask & truth) / np.count_nonzero(mask | truth),
        "auc": auc(probability, truth),
        "edge_f1": f1(mask[band], truth[band]) if band.any() else None,
    }


def f1(mask: np.ndarray, truth: np.ndarray) -> float:
    return 2 * np.count_nonzero(mask & truth) / (np.count_nonzero(mask) + np.count_nonzero(truth))


def auc(probability: np.ndarray, truth: np.ndarray) -> float | None:
    """The chance that a tampered pixel outranks an untouched one, with a tie as half."""
    tampered, untouched = np.sort(probability[truth]), np.sort(probability[~truth])
    if not untouched.size:
        return None
    ranks = int(untouched.searchsorted(tampered, "left").sum()) + int(untouched.searchsorted(tampered, "right").sum())
    return ranks / (2 * tampered.size * untouched.size)


def totals(images: Sequence[Scores]) -> Scores:
    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    flagged = mean([image["flagged_area"] for image in images if image["authentic"]])
    return {name: mean([image[name] for image in images]) for name in TAMPERED} | {"authentic_flagged_area": flagged}
