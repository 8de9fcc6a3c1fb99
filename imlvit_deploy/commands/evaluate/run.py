"""Running a data set through a runtime, and optionally through the reference beside it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.commands.evaluate.dataset import Dataset, Sample, Skipped, read_truth
from imlvit_deploy.commands.evaluate.metrics import Scores, score, totals
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.fit import resized, shrunk
from imlvit_deploy.images.orientation import as_stored
from imlvit_deploy.images.overlay import overlay, side_by_side
from imlvit_deploy.images.read import read_photo
from imlvit_deploy.runtime.runtime import Result, Runtime

if TYPE_CHECKING:
    from imlvit_deploy.runtime.reference import Reference

PANEL_SIDE = 512


def stored(result: Result) -> np.ndarray:
    return np.ascontiguousarray(as_stored(result.probability, result.orientation))


class Comparison:
    """What deployment changed. Keeps a picture of the image with the most flipped pixels."""

    def __init__(self, reference: "Reference") -> None:
        self.reference = reference
        self.scores: list[Scores] = []
        self.parities: dict[str, Parity] = {}
        self.worst = ""
        self.picture = np.empty(0)

    def add(self, sample: Sample, deployed: np.ndarray, truth: np.ndarray) -> Scores:
        expected = stored(self.reference.predict(sample.image))
        self.scores.append(score(expected, truth))
        parity = self.parities[sample.name] = Parity.between(deployed, expected)
        worst = self.parities.get(self.worst)
        if not worst or (parity.flipped, parity.largest) > (worst.flipped, worst.largest):
            pixels = shrunk(read_photo(sample.image).pixels, PANEL_SIDE, quick=True)
            difference = resized(np.abs(deployed - expected) / (parity.largest or 1), *pixels.shape[:2])
            self.worst = sample.name
            self.picture = side_by_side(
                {
                    "Truth": overlay(pixels, truth.astype(np.float32)),
                    "Reference": overlay(pixels, expected),
                    "Deployed": overlay(pixels, deployed),
                    f"Difference (white is {parity.largest:.1e})": (255 * difference)
                    .astype(np.uint8)[..., None]
                    .repeat(3, 2),
                }
            )
        return {"reference": self.scores[-1], "parity": asdict(parity)}

    def summary(self, deployed: Scores) -> Scores:
        expected = totals(self.scores)
        change = {name: None if value is None else deployed[name] - value for name, value in expected.items()}
        return expected | {
            "change": change,
            "parity": asdict(Parity.worst(self.parities.values())),
            "worst_image": self.worst,
        }


def evaluate(
    runtime: Runtime,
    dataset: Dataset,
    comparison: Comparison | None = None,
    on_image: Callable[[], object] = lambda: None,
) -> dict[str, Any]:
    images: list[Scores] = []
    skipped = list(dataset.skipped)
    results = runtime.predict_many((sample.image for sample in dataset.samples), return_errors=True)
    for sample, result in zip(dataset.samples, results, strict=True):
        on_image()
        try:
            if isinstance(result, InputError):
                raise result
            probability = stored(result)
            truth = read_truth(sample.mask) if sample.mask else np.zeros(probability.shape, bool)
        except InputError as error:
            skipped.append(Skipped(sample.name, "unreadable", str(error)))
            continue
        if truth.shape != probability.shape:
            sizes = "the mask is {1}x{0} and the image {3}x{2}".format(*truth.shape, *probability.shape)
            skipped.append(Skipped(sample.name, "wrong size", sizes))
            continue
        row = {"image": sample.name, "mask": sample.mask and str(sample.mask), "fit": result.fit} | score(
            probability, truth
        )
        images.append(row | (comparison.add(sample, probability, truth) if comparison else {}))
    if not images:
        first = f" The first of {len(skipped)} left out is {skipped[0].image}: {skipped[0].reason}" if skipped else ""
        raise InputError(f"The data set has no image that can be scored.{first}")
    authentic = sum(image["authentic"] for image in images)
    report = totals(images)
    if comparison:
        report["reference"] = comparison.summary(report)
    return report | {
        "bundle": runtime.bundle.manifest.name,
        "standin": runtime.bundle.manifest.standin,
        "backend": runtime.backend,
        "precision": runtime.precision,
        "counts": {
            "tampered": len(images) - authentic,
            "authentic": authentic,
            **Counter(item.kind for item in skipped),
        },
        "skipped": [item._asdict() for item in skipped],
        "unused_masks": dataset.unused_masks,
        "images": images,
    }
