"""The figures as tables and sentences, for the terminal and the page alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from imlvit_deploy.commands.evaluate.records import Evaluation, Means
from imlvit_deploy.commands.evaluate.robustness import DEGRADATIONS

METRICS = {
    "f1": "Pixel F1",
    "iou": "IoU",
    "auc": "AUC",
    "edge_f1": "F1 in the edge band",
    "authentic_flagged_area": "Flagged area of authentic images",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def bundle_label(evaluation: Evaluation, among: Sequence[Evaluation]) -> str:
    """As little as tells this bundle from the others."""
    namesakes = [other for other in among if other.bundle == evaluation.bundle]
    if all(other.bundle_path == evaluation.bundle_path for other in namesakes):
        return evaluation.bundle
    if len({other.bundle_precision for other in namesakes}) == len({other.bundle_path for other in namesakes}):
        return f"{evaluation.bundle} ({evaluation.bundle_precision})"
    return evaluation.bundle_path


def label(evaluation: Evaluation, among: Sequence[Evaluation]) -> str:
    """The data set, the bundle or both: whichever differ."""
    if len({other.bundle_path for other in among}) == 1:
        return evaluation.dataset
    if len({other.dataset for other in among}) == 1:
        return bundle_label(evaluation, among)
    return f"{evaluation.dataset}, {bundle_label(evaluation, among)}"


def counts_text(evaluation: Evaluation) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in evaluation.counts.items())
    return f"{counts}, {len(evaluation.unused_masks)} masks with no image"


def metrics_table(evaluation: Evaluation) -> Table:
    """One evaluation's means, beside the reference's where it ran."""
    columns: dict[str, Means] = {evaluation.precision: evaluation}
    if evaluation.reference:
        columns |= {"reference": evaluation.reference, "change": evaluation.reference.change}
    rows = [[title, *(figure(getattr(means, name)) for means in columns.values())] for name, title in METRICS.items()]
    return Table(["", *columns], rows)


def summary_table(evaluations: Sequence[Evaluation]) -> Table:
    """A row for each evaluation. A column in which no row has a figure is dropped."""
    columns: dict[str, Callable[[Evaluation], object]] = {
        "Data set": lambda row: row.dataset,
        "Bundle": lambda row: bundle_label(row, evaluations),
        "Ran in": lambda row: row.precision,
        "Tampered": lambda row: row.counts["tampered"],
        "Authentic": lambda row: row.counts["authentic"],
        "Left out": lambda row: len(row.skipped),
        "F1": lambda row: figure(row.f1),
        "IoU": lambda row: figure(row.iou),
        "AUC": lambda row: figure(row.auc),
        "Edge F1": lambda row: figure(row.edge_f1),
        "Best F1": lambda row: f"{figure(row.best.f1)} at {row.best.threshold:g}" if row.best else "-",
        "Authentic flagged": lambda row: figure(row.authentic_flagged_area),
        "Image AUC": lambda row: figure(row.image_auc),
        "Recall": lambda row: figure(row.operating_point.recall if row.operating_point else None),
        "Reference F1": lambda row: figure(row.reference.f1 if row.reference else None),
    }
    cells = {title: [str(cell(row)) for row in evaluations] for title, cell in columns.items()}
    filled = {title: column for title, column in cells.items() if set(column) != {"-"}}
    return Table(list(filled), [list(row) for row in zip(*filled.values(), strict=True)])


def robustness_table(evaluations: Sequence[Evaluation]) -> Table:
    """A row for each level of each degradation, and each evaluation's F1 and image AUC there."""
    header = ["Degradation", "Level"]
    rows = [["None", ""]]
    rows += [[f"{kind.title}, {kind.unit}", str(level)] for kind in DEGRADATIONS.values() for level in kind.levels]
    for evaluation in evaluations:
        prefix = f"{label(evaluation, evaluations)}: " if len(evaluations) > 1 else ""
        degraded = [scores for curve in (evaluation.robustness or {}).values() for scores in curve]
        for name, title in (("f1", "F1"), ("image_auc", "Image AUC")):
            if getattr(evaluation, name) is not None:
                header.append(prefix + title)
                for row, scores in zip(rows, [evaluation, *degraded], strict=True):
                    row.append(figure(getattr(scores, name)))
    return Table(header, rows)


def threshold_sentences(evaluation: Evaluation) -> list[str]:
    best = evaluation.best
    if best is None:
        return []
    sentences = [
        f"F1 is {figure(evaluation.f1)} at the threshold in use, {evaluation.threshold:g}, "
        f"and is best at {best.threshold:g}: {figure(best.f1)}."
    ]
    if not evaluation.counts["authentic"]:
        sentences.append("With no authentic images, there are no image-level figures. Add some with --authentic.")
    return sentences


def screening_sentences(evaluation: Evaluation) -> list[str]:
    point = evaluation.operating_point
    if point is None:
        return []
    sentences = [
        f"The image-level AUC of the score is {figure(evaluation.image_auc)}.",
        f"For at most {100 * point.allowed_false_alarms:g}% false alarms, take scores above {point.score!r}. "
        f"That takes {point.recall:.1%} of the tampered images and {point.false_alarms:.1%} of the authentic ones.",
    ]
    authentic = evaluation.counts["authentic"]
    if 0 < authentic * point.allowed_false_alarms < 1:
        sentences.append(f"That rate needs more authentic images than {authentic}, so expect more false alarms in use.")
    return sentences
