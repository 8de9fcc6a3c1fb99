"""Running a data set's images through a runtime, and laying each answer beside its truth."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from imlvit_deploy import Result, Runtime
from imlvit_deploy.commands.evaluate.data.dataset import Polarity, Sample, Skipped
from imlvit_deploy.commands.evaluate.data.truth import read_truth
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.orientation import as_stored


class Prediction(NamedTuple):
    """Masks are drawn on the stored pixel grid, whatever the photo's orientation, so both arrays are on that grid."""

    sample: Sample
    result: Result
    probability: np.ndarray
    truth: np.ndarray

    def pixels(self) -> np.ndarray:
        """The photo that was analysed, decoded again, on the same grid."""
        return np.ascontiguousarray(as_stored(self.result.photo(), self.result.orientation))


def stored_probability(result: Result) -> np.ndarray:
    return np.ascontiguousarray(as_stored(result.probability, result.orientation))


def predictions(runtime: Runtime, samples: Sequence[Sample], polarity: Polarity) -> Iterator[Prediction | Skipped]:
    results = runtime.predict_many((sample.image for sample in samples), return_errors=True)
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, InputError):
            yield Skipped(sample.name, "unreadable", str(result))
        else:
            yield _with_truth(sample, result, polarity)


def _with_truth(sample: Sample, result: Result, polarity: Polarity) -> Prediction | Skipped:
    probability = stored_probability(result)
    try:
        truth = read_truth(sample.mask, polarity) if sample.mask else np.zeros(probability.shape, bool)
    except InputError as error:
        return Skipped(sample.name, "unreadable", str(error))
    if truth.shape != probability.shape:
        sizes = "the mask is {1}x{0} and the image {3}x{2}".format(*truth.shape, *probability.shape)
        return Skipped(sample.name, "wrong size", sizes)
    return Prediction(sample, result, probability, truth)
