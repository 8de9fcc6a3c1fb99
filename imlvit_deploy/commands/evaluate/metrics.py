"""Pixel metrics for one image, and their means."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import numpy as np

from imlvit_deploy.commands.evaluate.records import Means, PixelScores, ThresholdF1
from imlvit_deploy.model.config import THRESHOLD
from imlvit_deploy.model.edges import edge_band


def score(probability: np.ndarray, truth: np.ndarray, threshold: float = THRESHOLD) -> PixelScores:
    mask = probability > threshold
    flagged_area = float(mask.mean())
    if not truth.any():
        return PixelScores(authentic=True, flagged_area=flagged_area, f1=None, iou=None, auc=None, edge_f1=None)
    band = edge_band(truth)
    return PixelScores(
        authentic=False,
        flagged_area=flagged_area,
        f1=f1(mask, truth),
        iou=float(np.count_nonzero(mask & truth) / np.count_nonzero(mask | truth)),
        auc=auc(probability[truth], probability[~truth]),
        edge_f1=f1(mask[band], truth[band]) if band.any() else None,
    )


def f1(mask: np.ndarray, truth: np.ndarray) -> float:
    return float(2 * np.count_nonzero(mask & truth) / (np.count_nonzero(mask) + np.count_nonzero(truth)))


def auc(tampered: np.ndarray | Sequence[float], untouched: np.ndarray | Sequence[float]) -> float | None:
    """The chance that a tampered pixel's or image's value is above an untouched one's, with a tie as half."""
    if not len(tampered) or not len(untouched):
        return None
    positives, negatives = np.sort(tampered), np.sort(untouched)
    below = int(negatives.searchsorted(positives, "left").sum())
    below_or_tied = int(negatives.searchsorted(positives, "right").sum())
    return (below + below_or_tied) / (2 * positives.size * negatives.size)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def totals(images: Sequence[PixelScores]) -> Means:
    return Means(
        f1=mean(image.f1 for image in images),
        iou=mean(image.iou for image in images),
        auc=mean(image.auc for image in images),
        edge_f1=mean(image.edge_f1 for image in images),
        authentic_flagged_area=mean(image.flagged_area for image in images if image.authentic),
    )


class F1Curve:
    """The mean F1 at every hundredth, and at the threshold in use. It keeps only running sums."""

    def __init__(self, threshold: float) -> None:
        self._in_use = threshold
        self._thresholds = sorted({threshold, *(step / 100 for step in range(1, 100))})
        self._sums = np.zeros(len(self._thresholds))
        self._images = 0

    def add(self, probability: np.ndarray, truth: np.ndarray) -> None:
        """Count a tampered image."""
        hits = self._count_above(probability[truth])
        false_alarms = self._count_above(probability[~truth])
        self._sums += 2 * hits / (hits + false_alarms + np.count_nonzero(truth))
        self._images += 1

    def points(self) -> list[ThresholdF1]:
        if not self._images:
            return []
        means = (self._sums / self._images).tolist()
        return [ThresholdF1(threshold, f1) for threshold, f1 in zip(self._thresholds, means, strict=True)]

    def best(self) -> ThresholdF1 | None:
        """Among equals, the nearest to the threshold in use."""
        return max(self.points(), key=lambda point: (point.f1, -abs(point.threshold - self._in_use)), default=None)

    def _count_above(self, values: np.ndarray) -> np.ndarray:
        thresholds = np.array(self._thresholds, values.dtype)  # Rounded as `probability > threshold` rounds them.
        return values.size - np.sort(values).searchsorted(thresholds, "right")
