"""What an evaluation finds. The JSON file has these records under these names, less the optional ones not asked for."""

from msgspec import Struct

from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.commands.evaluate.data.dataset import Polarity, Skipped


class PixelScores(Struct, kw_only=True):
    """One image's. An image with no tampered pixel is authentic, and has only a flagged area."""

    authentic: bool
    flagged_area: float
    f1: float | None
    iou: float | None
    auc: float | None
    edge_f1: float | None


class ImageScores(PixelScores, kw_only=True, omit_defaults=True):
    image: str
    mask: str | None
    fit: str
    score: float
    reference: PixelScores | None = None
    parity: Parity | None = None


class Means(Struct, kw_only=True):
    """Each is None where no image has that figure."""

    f1: float | None
    iou: float | None
    auc: float | None
    edge_f1: float | None
    authentic_flagged_area: float | None


class ReferenceScores(Means, kw_only=True):
    change: Means
    parity: Parity
    worst_image: str


class ThresholdF1(Struct):
    threshold: float
    f1: float


class OperatingPoint(Struct, kw_only=True):
    """What happens if an image is held back when its score is above `score`."""

    allowed_false_alarms: float
    score: float
    false_alarms: float
    recall: float


class DegradedScores(Struct, kw_only=True):
    level: float
    f1: float | None
    image_auc: float | None


class Evaluation(Means, kw_only=True, omit_defaults=True):
    """One bundle on one data set."""

    dataset: str
    dataset_path: str
    tampered_colour: Polarity
    bundle: str
    bundle_path: str
    bundle_precision: str
    standin: bool
    backend: str
    precision: str
    threshold: float
    best: ThresholdF1 | None
    image_auc: float | None
    operating_point: OperatingPoint | None
    counts: dict[str, int]
    reference: ReferenceScores | None = None
    robustness: dict[str, list[DegradedScores]] | None = None
    f1_by_threshold: list[ThresholdF1]
    skipped: list[Skipped]
    unused_masks: list[str]
    images: list[ImageScores]
