"""The page's curves, as points. The template draws them."""

from collections.abc import Sequence
from typing import NamedTuple

from imlvit_deploy.commands.evaluate.records import Evaluation
from imlvit_deploy.commands.evaluate.robustness import DEGRADATIONS
from imlvit_deploy.commands.evaluate.screening import recall_curve, split_scores

Point = tuple[float, float]
"""Across and up, each from 0 to 1."""
QUARTERS = ["0", "0.25", "0.5", "0.75", "1"]


class Line(NamedTuple):
    points: list[Point]
    dots: list[Point]


class Chart(NamedTuple):
    title: str
    across: str
    up: str
    ticks: list[str]
    """Spread evenly across."""
    lines: list[Line]
    """One for each evaluation, with no points where it lacks the figure."""


def operating_charts(evaluations: Sequence[Evaluation]) -> list[Chart]:
    by_threshold, by_false_alarms = [], []
    for evaluation in evaluations:
        best, point = evaluation.best, evaluation.operating_point
        curve = [(step.threshold, step.f1) for step in evaluation.f1_by_threshold]
        by_threshold.append(Line(curve, [(best.threshold, best.f1)] if best else []))
        curve = recall_curve(*split_scores(evaluation.images))
        by_false_alarms.append(Line(curve, [(point.false_alarms, point.recall)] if point else []))
    charts = [
        Chart("F1 across thresholds", "Threshold", "Pixel F1", QUARTERS, by_threshold),
        Chart("Images found, by score", "False alarms among authentic images", "Recall", QUARTERS, by_false_alarms),
    ]
    return _with_points(charts)


def robustness_charts(evaluations: Sequence[Evaluation]) -> list[Chart]:
    charts = []
    for metric, up in (("f1", "Pixel F1"), ("image_auc", "Image AUC")):
        for name, kind in DEGRADATIONS.items():
            lines = [_robustness_line(evaluation, name, metric) for evaluation in evaluations]
            charts.append(Chart(kind.title, kind.unit, up, ["none", *map(str, kind.levels)], lines))
    return _with_points(charts)


def _robustness_line(evaluation: Evaluation, degradation: str, metric: str) -> Line:
    if not evaluation.robustness or getattr(evaluation, metric) is None:
        return Line([], [])
    values = [getattr(scores, metric) for scores in (evaluation, *evaluation.robustness[degradation])]
    points = [(index / (len(values) - 1), value) for index, value in enumerate(values)]
    return Line(points, points)


def _with_points(charts: list[Chart]) -> list[Chart]:
    return [chart for chart in charts if any(line.points for line in chart.lines)]
