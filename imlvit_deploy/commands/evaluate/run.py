"""Evaluating one bundle on one data set. Each image is scored as it comes, and its pixels are then let go."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import asdict

from imlvit_deploy import Runtime
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.commands.evaluate.comparison import ChangedImage, draw_change, reference_scores, severity
from imlvit_deploy.commands.evaluate.data.dataset import Dataset, Skipped
from imlvit_deploy.commands.evaluate.examples import Example, WorstImages
from imlvit_deploy.commands.evaluate.metrics import F1Curve, auc, score, totals
from imlvit_deploy.commands.evaluate.records import Evaluation, ImageScores
from imlvit_deploy.commands.evaluate.robustness import Robustness
from imlvit_deploy.commands.evaluate.samples import Prediction, predictions, stored_probability
from imlvit_deploy.commands.evaluate.screening import operating_point, split_scores

if TYPE_CHECKING:
    from imlvit_deploy.runtime.reference import Reference

WORST_TAMPERED, WORST_AUTHENTIC = 8, 4


@dataclass(frozen=True)
class Settings:
    false_alarms: float = 0.05
    robustness: bool = False
    examples: bool = False
    """Whether to draw the worst images."""


class Outcome(NamedTuple):
    evaluation: Evaluation
    worst_tampered: list[Example]
    worst_authentic: list[Example]
    most_changed: ChangedImage | None


def evaluate(
    runtime: Runtime,
    dataset: Dataset,
    settings: Settings = Settings(),
    reference: "Reference | None" = None,
    on_image: Callable[[], object] = lambda: None,
) -> Outcome:
    """Scores at the runtime's threshold. With a `reference`, also what deployment changed."""
    scorer = Scorer(runtime, dataset, settings, reference)
    for prediction in predictions(runtime, dataset.samples, dataset.polarity):
        if isinstance(prediction, Skipped):
            scorer.skipped.append(prediction)
        else:
            scorer.add(prediction)
        on_image()
    return scorer.outcome()


class Scorer:
    def __init__(self, runtime: Runtime, dataset: Dataset, settings: Settings, reference: "Reference | None") -> None:
        self.runtime, self.dataset, self.settings, self.reference = runtime, dataset, settings, reference
        self.images: list[ImageScores] = []
        self.skipped = list(dataset.skipped)
        self.curve = F1Curve(runtime.threshold)
        self.robustness = Robustness(runtime) if settings.robustness else None
        self.worst_tampered, self.worst_authentic = WorstImages(WORST_TAMPERED), WorstImages(WORST_AUTHENTIC)
        self.most_changed: ChangedImage | None = None

    def add(self, prediction: Prediction) -> None:
        sample, result, probability, truth = prediction
        scores = ImageScores(
            image=sample.name,
            mask=str(sample.mask) if sample.mask else None,
            fit=result.fit,
            score=result.score,
            **asdict(score(probability, truth, self.runtime.threshold)),
        )
        self.images.append(scores)
        if not scores.authentic:
            self.curve.add(probability, truth)
        if self.reference:
            self._compare(self.reference, prediction, scores)
        if self.robustness:
            self.robustness.add(prediction.pixels(), truth)
        if self.settings.examples and scores.f1 is not None:
            self.worst_tampered.offer(scores.f1, scores, prediction)
        elif self.settings.examples:
            self.worst_authentic.offer(-scores.score, scores, prediction)

    def outcome(self) -> Outcome:
        manifest = self.runtime.bundle.manifest
        tampered, authentic = split_scores(self.images)
        left_out: dict[str, int] = Counter(item.kind for item in self.skipped)
        evaluation = Evaluation(
            **asdict(totals(self.images)),
            dataset=self.dataset.name,
            dataset_path=str(self.dataset.path.absolute()),
            tampered_colour=self.dataset.polarity,
            bundle=manifest.name,
            bundle_path=str(self.runtime.bundle.path),
            bundle_precision=manifest.precision,
            standin=manifest.standin,
            backend=self.runtime.backend,
            precision=self.runtime.precision,
            threshold=self.runtime.threshold,
            best=self.curve.best(),
            image_auc=auc(tampered, authentic),
            operating_point=operating_point(tampered, authentic, self.settings.false_alarms),
            counts={"tampered": tampered.size, "authentic": authentic.size, **left_out},
            reference=reference_scores(self.images, self.most_changed.name) if self.most_changed else None,
            robustness=self.robustness.summary() if self.robustness else None,
            f1_by_threshold=self.curve.points(),
            skipped=self.skipped,
            unused_masks=self.dataset.unused_masks,
            images=self.images,
        )
        worst = self.worst_tampered.worst_first(), self.worst_authentic.worst_first()
        return Outcome(evaluation, *worst, self.most_changed)

    def _compare(self, reference: "Reference", prediction: Prediction, scores: ImageScores) -> None:
        sample, result, deployed, truth = prediction
        expected = stored_probability(reference.predict(result.source))
        scores.reference = score(expected, truth, self.runtime.threshold)
        scores.parity = parity = Parity.between(deployed, expected)
        if self.most_changed is None or severity(parity) > severity(self.most_changed.parity):
            self.most_changed = ChangedImage(sample.name, parity, draw_change(prediction, expected))
