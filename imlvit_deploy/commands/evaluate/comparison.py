"""What deployment changed: a bundle's probabilities beside those of the PyTorch reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict

from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.commands.evaluate.metrics import totals
from imlvit_deploy.commands.evaluate.records import ImageScores, Means, ReferenceScores
from imlvit_deploy.commands.evaluate.samples import Prediction
from imlvit_deploy.images.fit import resized, shrunk
from imlvit_deploy.images.overlay import encode, overlay, side_by_side
from imlvit_deploy.system.files import write_atomically

PANEL_SIDE = 512


def severity(parity: Parity) -> tuple[float, float]:
    return parity.flipped, parity.largest


class ChangedImage(NamedTuple):
    name: str
    parity: Parity
    picture: np.ndarray


def draw_change(prediction: Prediction, expected: np.ndarray) -> np.ndarray:
    _, _, deployed, truth = prediction
    pixels = shrunk(prediction.pixels(), PANEL_SIDE, quick=True)
    difference = np.abs(deployed - expected)
    largest = float(difference.max())
    grey = (255 * resized(difference / (largest or 1), *pixels.shape[:2])).astype(np.uint8)
    return side_by_side(
        {
            "Truth": overlay(pixels, truth.astype(np.float32)),
            "Reference": overlay(pixels, expected),
            "Deployed": overlay(pixels, deployed),
            f"Difference (white is {largest:.1e})": np.dstack([grey] * 3),
        }
    )


def write_most_changed(path: Path, candidates: Sequence[ChangedImage | None]) -> str | None:
    """Save the picture of the image that changed most, if any was compared, and return its name."""
    worst = max(filter(None, candidates), key=lambda image: severity(image.parity), default=None)
    if worst is None:
        return None
    write_atomically(path, encode(worst.picture, ".png"))
    return worst.name


def reference_scores(images: Sequence[ImageScores], most_changed: str) -> ReferenceScores:
    deployed = asdict(totals(images))
    expected = asdict(totals([image.reference for image in images if image.reference]))
    change = {name: None if value is None else deployed[name] - value for name, value in expected.items()}
    parity = Parity.worst([image.parity for image in images if image.parity])
    return ReferenceScores(**expected, change=Means(**change), parity=parity, worst_image=most_changed)
