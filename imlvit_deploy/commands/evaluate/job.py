"""Evaluating every bundle on every data set, and judging whether the run passed."""

from collections.abc import Callable, Sequence
from pathlib import Path

from imlvit_deploy import Runtime
from imlvit_deploy.bundle.folder import find_bundle
from imlvit_deploy.commands.evaluate.data.dataset import Dataset, Skipped
from imlvit_deploy.commands.evaluate.records import Evaluation
from imlvit_deploy.commands.evaluate.run import Outcome, Settings, evaluate
from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import Large
from imlvit_deploy.runtime.options import check_large, open_bundle


def find_bundles(paths: Sequence[Path], allow_standin: bool, large: Large) -> list[Path]:
    """The later ones are checked now, so that a fault in the last does not waste the others' runs."""
    bundles = list(dict.fromkeys(paths)) or [find_bundle(None)]
    for bundle in bundles[1:]:
        check_large(open_bundle(bundle, allow_standin), large)
    return bundles


def require_samples(datasets: Sequence[Dataset]) -> None:
    for dataset in datasets:
        if not dataset.samples:
            raise InputError(_nothing_scored(dataset.name, "image", dataset.skipped))


def evaluate_all(
    bundles: Sequence[Path],
    open_runtime: Callable[[Path], Runtime],
    datasets: Sequence[Dataset],
    settings: Settings,
    with_reference: bool,
    on_image: Callable[[], object],
) -> list[Outcome]:
    """The outcomes set by set, so that the bundles stand side by side. One bundle is open at a time."""
    by_bundle = []
    for bundle in bundles:
        with open_runtime(bundle) as runtime:
            reference = None
            if with_reference:
                from imlvit_deploy.runtime.reference import Reference

                reference = Reference(runtime.bundle, runtime.device, runtime.large)
            by_bundle.append([evaluate(runtime, dataset, settings, reference, on_image) for dataset in datasets])
    return [outcome for outcomes in zip(*by_bundle, strict=True) for outcome in outcomes]


def failures(evaluations: Sequence[Evaluation], min_f1: float | None) -> list[str]:
    """Why the run should exit with an error, if it should."""
    found = []
    for evaluation in evaluations:
        name = f"{evaluation.bundle_path} on {evaluation.dataset}"
        if evaluation.f1 is None and evaluation.skipped:
            kind = "tampered image" if evaluation.images else "image"
            found.append(_nothing_scored(evaluation.dataset, kind, evaluation.skipped))
        elif min_f1 is not None and evaluation.f1 is None:
            found.append(f"{name} has no F1 for --min-f1 to judge, because no image is tampered.")
        elif min_f1 is not None and evaluation.f1 is not None and evaluation.f1 < min_f1:
            found.append(f"The F1 of {name} is {evaluation.f1:.6f}, below --min-f1 {min_f1}.")
    return list(dict.fromkeys(found))


def _nothing_scored(dataset: str, kind: str, skipped: Sequence[Skipped]) -> str:
    first = f" The first of {len(skipped)} left out is {skipped[0].image}: {skipped[0].reason}" if skipped else ""
    return f"The data set {dataset} has no {kind} that can be scored.{first}"
