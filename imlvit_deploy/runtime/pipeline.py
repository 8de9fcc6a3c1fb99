"""From what a caller passes to a result: decoding, fitting, grouping by graph, and putting the answer together."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.fit import Fit, Fitted, choose_fit, shrunk
from imlvit_deploy.images.orientation import as_shown
from imlvit_deploy.images.read import Photo, read_photo
from imlvit_deploy.model.config import THRESHOLD, Large, Size

PREVIEW_SIDE = 256


@dataclass(frozen=True, eq=False)
class Result:
    probability: np.ndarray = field(repr=False)
    """(height, width) float32: the probability that each pixel was tampered with, on the photo as a viewer shows it."""
    fit: Fit
    """How the image was brought to the model's canvas."""
    orientation: int = 1
    """The EXIF orientation by which the probabilities were turned."""
    preview: np.ndarray | None = field(default=None, repr=False)
    """For a file, a small RGB copy of it, turned likewise."""

    @cached_property
    def mask(self) -> np.ndarray:
        """(height, width) bool."""
        return self.probability > THRESHOLD


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


class Job:
    """One image, from a path or a checked array."""

    def __init__(self, source: Any, bundle: Bundle, large: Large) -> None:
        pixels, self.orientation = read_photo(source) if is_path(source) else Photo(source)
        canvas = bundle.manifest.config.canvas
        height, width, _ = pixels.shape
        self.fitted = Fitted(pixels, choose_fit(height, width, canvas, bundle.manifest.feed, large), canvas)
        self.preview = None
        if is_path(source):
            small = self.fitted.pieces[0] if self.fitted.fit == "shrink" else pixels
            self.preview = np.ascontiguousarray(as_shown(shrunk(small, PREVIEW_SIDE, quick=True), self.orientation))

    def result(self) -> Result:
        probability = np.ascontiguousarray(as_shown(self.fitted.whole(), self.orientation))
        return Result(probability, self.fitted.fit, self.orientation, self.preview)


Item = Job | Result | InputError
"""What flows through `predict_many`: work to do, or an answer that only has to keep its place."""


def windows(items: Iterable[Item], pieces: int) -> Iterator[list[Item]]:
    """Runs of neighbouring items with about this many pieces, within which batches are formed."""
    window: list[Item] = []
    count = 0
    try:
        for item in items:
            window.append(item)
            count += len(item.fitted.pieces) if isinstance(item, Job) else 1
            if count >= pieces:
                yield window
                window, count = [], 0
    except Exception:
        yield window  # What the caller's iterable gave before it failed is still answered.
        raise
    yield window


def run_jobs(
    items: Sequence[Item], bundle: Bundle, batch: int, run: Callable[[Size, int, list], list]
) -> Sequence[Item]:
    """Run every piece on the smallest graph that holds it: in batches where they are full, and otherwise singly."""
    groups: dict[Size, list[tuple[Fitted, int]]] = defaultdict(list)
    for item in items:
        if isinstance(item, Job):
            for index, piece in enumerate(item.fitted.pieces):
                groups[bundle.size_for(*piece.shape[:2])].append((item.fitted, index))
    for size, group in groups.items():
        start = 0
        while start < len(group):
            count = batch if len(group) - start >= batch else 1
            chosen = group[start : start + count]
            outputs = run(size, count, [fitted.pieces[index] for fitted, index in chosen])
            for (fitted, index), probability in zip(chosen, outputs, strict=True):
                fitted.put(index, probability)
            start += count
    return items
