"""Candidates for `Result.score`, compared by image-level AUC on generated splices of very different sizes.

The model is the tiny one of benchmarks.splices. It flags nothing in clean authentic photos, so the comparison is
repeated on photos that mislead it, as real ones mislead a real model.
"""

import io
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks import record
from benchmarks.splices import FRESH_SEEDS, splice, trained_model
from imlvit_deploy.images.score import strongest_square
from imlvit_deploy.model.config import THRESHOLD

RADII = {"3-6": (3, 6), "6-12": (6, 12), "12-25": (12, 25), "25-80": (25, 80)}
"""In pixels, on a photo of 224x224."""
SPLICES_OF_EACH_SIZE, AUTHENTIC = 50, 100


def mean_of_highest(probability: np.ndarray, count: int) -> float:
    return float(np.sort(probability, axis=None)[-count:].mean())


CANDIDATES: dict[str, Callable[[np.ndarray], float]] = {
    "flagged share": lambda probability: float((probability > THRESHOLD).mean()),
    "mean": lambda probability: float(probability.mean()),
    "maximum": lambda probability: float(probability.max()),
    **{f"highest {count} pixels": partial(mean_of_highest, count=count) for count in (64, 1024)},
    **{f"square of {side}": partial(strongest_square, side=side) for side in (4, 8, 16, 32)},
}


def with_noise(image: np.ndarray, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).normal(0, 7, image.shape)
    return (image + noise).round().clip(0, 255).astype(np.uint8)


def as_jpeg(image: np.ndarray, seed: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=95, subsampling=0)
    return np.array(Image.open(file))


CONDITIONS = {"clean": lambda image, seed: image, "noise of 7": with_noise, "JPEG 95": as_jpeg}


def auc(tampered: list[float], authentic: list[float]) -> float:
    return float(roc_auc_score([1] * len(tampered) + [0] * len(authentic), tampered + authentic))


def main() -> None:
    model, origin = trained_model(__doc__)
    kinds = [kind for kind in RADII for _ in range(SPLICES_OF_EACH_SIZE)] + ["authentic"] * AUTHENTIC
    scores: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for seed, kind in enumerate(kinds, FRESH_SEEDS):
        image, _ = splice(seed, radius=RADII[kind]) if kind in RADII else splice(seed, tampered=False)
        for condition, degrade in CONDITIONS.items():
            probability = model.predict(degrade(image, seed))
            for name, candidate in CANDIDATES.items():
                scores[name, condition, kind].append(candidate(probability))

    figures = {}
    for name in CANDIDATES:
        by_radius = {
            condition: {
                kind: auc(scores[name, condition, kind], scores[name, condition, "authentic"]) for kind in RADII
            }
            for condition in CONDITIONS
        }
        by_condition = {condition: fmean(aucs.values()) for condition, aucs in by_radius.items()}
        figures[name] = {"mean": fmean(by_condition.values()), "by_condition": by_condition, "by_radius": by_radius}
        print(f"{name:20} {figures[name]['mean']:.3f}", {key: round(value, 3) for key, value in by_condition.items()})
    counts = {"splices_of_each_size": SPLICES_OF_EACH_SIZE, "authentic": AUTHENTIC}
    record("score", origin | counts | {"auc": figures})


if __name__ == "__main__":
    main()
