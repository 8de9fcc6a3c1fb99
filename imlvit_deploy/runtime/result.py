"""What a prediction returns."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from imlvit_deploy.errors import InputError
from imlvit_deploy.images.fit import Fit
from imlvit_deploy.images.memory import enough_memory
from imlvit_deploy.images.orientation import as_shown
from imlvit_deploy.images.overlay import overlay
from imlvit_deploy.images.read import EncodedImage, Photo, read_photo
from imlvit_deploy.images.regions import Region, find_regions
from imlvit_deploy.images.score import strongest_square
from imlvit_deploy.model.config import THRESHOLD

__all__ = ["Region", "Result"]

MAX_REGIONS = 1000
MAX_REGIONS_IN_JSON = 100


@dataclass(frozen=True, eq=False)
class Result:
    """One image's probabilities, and what follows from them, which is computed when it is first asked for."""

    probability: np.ndarray = field(repr=False)
    """(height, width) float32: the probability that each pixel was tampered with, on the photo as a viewer shows it."""
    fit: Fit
    """How the image was brought to the model's canvas."""
    orientation: int = 1
    """The EXIF orientation by which the probabilities were turned."""
    preview: np.ndarray | None = field(default=None, repr=False)
    """For an encoded image, a small RGB copy of it, turned likewise."""
    threshold: float = THRESHOLD
    """The probability above which a pixel is flagged."""
    source: EncodedImage | Photo | None = field(default=None, repr=False)
    """What was analysed: the file's bytes, or a copy of the caller's pixels."""
    model_probability: np.ndarray | None = field(default=None, repr=False)
    """The probabilities before they were resized to the image, if they were."""

    @cached_property
    def mask(self) -> np.ndarray:
        """(height, width) bool."""
        with enough_memory("make the mask"):
            return self.probability > self.threshold

    @property
    def regions(self) -> list[Region]:
        """The mask's connected regions, largest first, up to `MAX_REGIONS` of them."""
        return self._found_regions[1]

    @property
    def region_count(self) -> int:
        """How many regions there are, listed or not."""
        return self._found_regions[0]

    @cached_property
    def score(self) -> float:
        """From 0 to 1, for ranking images; it is no verdict. The threshold has no part in it.

        It is taken at the model's resolution, so that a speck does not count for more in a larger photo.
        """
        return strongest_square(self.probability if self.model_probability is None else self.model_probability)

    def photo(self) -> np.ndarray:
        """(height, width, 3) uint8 RGB: the pixels that were analysed, as shown. A file is decoded again."""
        if self.source is None:
            raise InputError("This Result was made without its image, so it has no photo and no overlay.")
        shown = as_shown(*(read_photo(self.source) if isinstance(self.source, EncodedImage) else self.source))
        shown.flags.writeable = False
        return shown

    def overlay(self) -> np.ndarray:
        """(height, width, 3) uint8 RGB: a heat map on the photo in grey, as shown. Each call draws a fresh one."""
        with enough_memory("draw the overlay"):
            return overlay(self.photo(), self.probability)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values: the result's fields in a line of results.jsonl."""
        height, width = self.probability.shape
        return {
            "width": width,
            "height": height,
            "fit": self.fit,
            "orientation": self.orientation,
            "score": self.score,
            "threshold": self.threshold,
            "tampered_fraction": int(np.count_nonzero(self.mask)) / self.mask.size,
            "max_probability": float(self.probability.max()),
            "region_count": self.region_count,
            "regions": [asdict(region) for region in self.regions[:MAX_REGIONS_IN_JSON]],
        }

    @cached_property
    def _found_regions(self) -> tuple[int, list[Region]]:
        with enough_memory("find the mask's regions"):
            return find_regions(self.mask, self.probability, MAX_REGIONS)
