"""One image's way to its result: taken from the caller, decoded and fitted, run in pieces, and put together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.fit import Fitted, Fitting, shrunk
from imlvit_deploy.images.inputs import Source
from imlvit_deploy.images.memory import enough_memory
from imlvit_deploy.images.orientation import as_shown
from imlvit_deploy.images.pixels import stored_rgb
from imlvit_deploy.images.read import EncodedImage, Photo, in_memory, name_of, opened, read_header
from imlvit_deploy.model.config import Size
from imlvit_deploy.runtime.result import Result
from imlvit_deploy.system.allocator import return_freed_memory

PREVIEW_SIDE = 256
RGB_BYTES, PROBABILITY_BYTES = 3, 4
HEAVY_BYTES = 48 * 2**20
"""About 10 megapixels."""

Run = Callable[[Size, int, list[Any]], list[np.ndarray]]
"""Runs the graph of this size and batch on as many pieces."""


class Job:
    """Its steps are `take`, `prepare`, `run_jobs` and `finish`. A bad image keeps its error and skips what is left."""

    _source: Source
    _fitted: Fitted

    def __init__(self, fitting: Fitting, threshold: float) -> None:
        self.fitting, self.threshold = fitting, threshold
        self.name = "the image"
        self.weight = 0
        """About the most bytes that it will hold at once."""
        self.pieces: list[Any] = []
        """What is waiting for the model."""
        self._is_prepared = False
        self._preview: np.ndarray | None = None
        self._error: InputError | None = None

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            with enough_memory(f"analyse {self.name}"):
                yield
        except InputError as error:
            self._error = InputError(str(error))  # A new one, as the traceback would keep the pixels alive.
            self.pieces = []

    def take(self, source: Source) -> None:
        """Weigh the image. Of a file, only the header is read."""
        self._source = source
        if isinstance(source, Photo):
            height, width, _ = source.pixels.shape
            self.weight = height * width * (RGB_BYTES + PROBABILITY_BYTES)
        else:
            self.name = name_of(source)
            height, width, self.weight = read_header(source)  # The probabilities take the decoded image's place.
            if self.fitting.choose(height, width) != "shrink":
                self.weight += height * width * RGB_BYTES

    def prepare(self) -> None:
        """Decode the image and fit it to the canvas."""
        if self._error or self._is_prepared:
            return
        self._is_prepared = True
        with self.keeping_errors():
            self._fit()
            self.pieces = self._fitted.pieces
        if self.weight > HEAVY_BYTES:
            return_freed_memory()

    def put(self, index: int, probability: np.ndarray) -> None:
        with self.keeping_errors():
            self._fitted.put(index, probability)

    def finish(self) -> Result | InputError:
        """The job holds nothing large afterwards."""
        if not self._error:
            with self.keeping_errors():
                result = self._result()
        for large in ("_source", "_fitted"):
            vars(self).pop(large, None)
        return self._error or result

    def _fit(self) -> None:
        if isinstance(self._source, Photo):
            self._fitted = Fitted(self._source.pixels, self.fitting, self._source.orientation)
            return
        self._source = in_memory(self._source)  # The result keeps the very bytes that are decoded.
        with opened(self._source) as image:
            rgb, orientation = stored_rgb(image)
        self._fitted = Fitted(rgb, self.fitting, orientation)
        small = shrunk(self._fitted.pixels, PREVIEW_SIDE, quick=True)
        self._preview = np.ascontiguousarray(as_shown(small, orientation))

    def _result(self) -> Result:
        assert isinstance(self._source, EncodedImage | Photo)
        fitted = self._fitted
        return Result(
            probability=fitted.whole(),
            fit=fitted.fit,
            orientation=fitted.orientation,
            preview=self._preview,
            threshold=self.threshold,
            source=self._source,
            model_probability=fitted.probability if fitted.fit in ("shrink", "stretch") else None,
        )


def run_jobs(jobs: Sequence[Job], bundle: Bundle, batch: int, run: Run) -> None:
    """Run every piece on the smallest graph that holds it: in batches where they are full, and otherwise singly."""
    by_size: dict[Size, list[tuple[Job, int, Any]]] = defaultdict(list)
    for job in jobs:
        for index, piece in enumerate(job.pieces):
            by_size[bundle.size_for(*piece.shape[:2])].append((job, index, piece))
        job.pieces = []
    for size, waiting in by_size.items():
        start = 0
        while start < len(waiting):
            count = batch if len(waiting) - start >= batch else 1
            chosen = waiting[start : start + count]
            outputs = run(size, count, [piece for _, _, piece in chosen])
            for (job, index, _), probability in zip(chosen, outputs, strict=True):
                job.put(index, probability)
            start += count


def run_alone(job: Job, bundle: Bundle, batch: int, run: Run) -> Result:
    """Every step after `take`, on this thread. A bad image raises."""
    job.prepare()
    run_jobs([job], bundle, batch, run)
    answer = job.finish()
    if isinstance(answer, InputError):
        raise answer
    return answer
