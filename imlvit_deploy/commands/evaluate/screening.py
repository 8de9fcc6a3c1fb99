"""How well the images' scores tell tampered images from authentic ones."""

from collections.abc import Sequence

import numpy as np

from imlvit_deploy.commands.evaluate.records import ImageScores, OperatingPoint


def split_scores(images: Sequence[ImageScores]) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the tampered images, and of the authentic ones."""
    scores = np.array([image.score for image in images])
    authentic = np.array([image.authentic for image in images], bool)
    return scores[~authentic], scores[authentic]


def share_above(scores: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
    return (scores.size - np.sort(scores).searchsorted(cutoffs, "right")) / scores.size


def operating_point(tampered: np.ndarray, authentic: np.ndarray, rate: float) -> OperatingPoint | None:
    """The lowest score that at most `rate` of the authentic images are above."""
    if not tampered.size or not authentic.size:
        return None
    cutoff = authentic[share_above(authentic, authentic) <= rate].min()
    return OperatingPoint(
        allowed_false_alarms=rate,
        score=float(cutoff),
        false_alarms=float(np.mean(authentic > cutoff)),
        recall=float(np.mean(tampered > cutoff)),
    )


def recall_curve(tampered: np.ndarray, authentic: np.ndarray, steps: int = 200) -> list[tuple[float, float]]:
    """The ROC curve as (false alarms, recall), at about `steps` scores of each kind however many images there are."""
    if not tampered.size or not authentic.size:
        return []
    shares = np.linspace(0, 1, steps)
    cutoffs = np.unique([np.quantile(scores, shares, method="nearest") for scores in (tampered, authentic)])[::-1]
    points = zip(share_above(authentic, cutoffs).tolist(), share_above(tampered, cutoffs).tolist(), strict=True)
    return [*points, (1.0, 1.0)]
