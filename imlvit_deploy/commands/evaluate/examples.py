"""Pictures of the images on which a bundle did worst."""

import heapq
from typing import NamedTuple

import cv2
import numpy as np

from imlvit_deploy.commands.evaluate.records import ImageScores
from imlvit_deploy.commands.evaluate.samples import Prediction
from imlvit_deploy.images.fit import resized, shrunk
from imlvit_deploy.images.orientation import as_shown
from imlvit_deploy.images.overlay import encode, overlay

SIDE = 360
JPEG_QUALITY = 85


class Example(NamedTuple):
    scores: ImageScores
    panels: dict[str, bytes]
    """JPEG files by title, of the photo as a viewer shows it."""


class WorstImages:
    """The `count` images of lowest merit so far. An image is drawn only when it gets in."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._offered = 0
        self._heap: list[tuple[float, int, Example]] = []  # The least bad is first.

    def offer(self, merit: float, scores: ImageScores, prediction: Prediction) -> None:
        self._offered += 1
        is_full = len(self._heap) == self._count
        if is_full and merit >= -self._heap[0][0]:
            return
        heapq.heappush(self._heap, (-merit, -self._offered, Example(scores, _panels(prediction))))
        if is_full:
            heapq.heappop(self._heap)

    def worst_first(self) -> list[Example]:
        return [example for *_, example in sorted(self._heap, reverse=True)]


def _panels(prediction: Prediction) -> dict[str, bytes]:
    pixels = shrunk(prediction.pixels(), SIDE, quick=True)
    truth = resized(prediction.truth * np.uint8(255), *pixels.shape[:2])
    pictures = {"Photo": pixels, "Truth": truth, "Prediction": overlay(pixels, prediction.probability)}
    panels = {}
    for title, picture in pictures.items():
        upright = np.ascontiguousarray(as_shown(picture, prediction.result.orientation))
        panels[title] = encode(upright, ".jpg", cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY)
    return panels
