"""The `evaluate` command's options and printing."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from imlvit_deploy.cli.console import notice, progress, say, table
from imlvit_deploy.cli.options import (
    BackendOption,
    DeviceOption,
    JsonOption,
    LargeOption,
    PrecisionOption,
    StandinOption,
    ThreadsOption,
    ThresholdOption,
    check_writable,
)
from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import THRESHOLD

if TYPE_CHECKING:
    from imlvit_deploy.commands.evaluate.records import Evaluation

LEFT_OUT_SHOWN = 20


def _check_share(value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 1:
        raise BadParameter(f"{value} is not from 0 to 1.")
    return value


def evaluate(
    datasets: Annotated[
        list[Path] | None, Argument(metavar="[DATASET]...", help="Folders as downloaded, or JSON or text lists.")
    ] = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="The tampered images of any other layout.")] = None,
    masks: Annotated[Path | None, Option(metavar="DIR", help="Their masks, unless they are among them.")] = None,
    authentic: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Authentic photos, added to every set. May be repeated.")
    ] = None,
    mask_suffix: Annotated[
        str | None, Option(metavar="TEXT", help="What a mask's name adds to its image's, if not _gt or _mask.")
    ] = None,
    tampered: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]white|black", help="The masks' colour where tampered, for all sets or the named one."),
    ] = None,
    bundle: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Repeat it to compare bundles. May be left out when engines/ holds just one."),
    ] = None,
    threshold: ThresholdOption = THRESHOLD,
    false_alarms: Annotated[
        float, Option(metavar="RATE", callback=_check_share, help="The share of authentic images that may be flagged.")
    ] = 0.05,
    robustness: Annotated[
        bool, Option("--robustness", help="Score again under JPEG compression, blur, noise and downscaling.")
    ] = False,
    min_f1: Annotated[
        float | None, Option(metavar="F1", callback=_check_share, help="Exit with 1 if any F1 is lower.")
    ] = None,
    json: JsonOption = None,
    csv: Annotated[Path | None, Option(metavar="FILE", dir_okay=False, help="Write a row for each image.")] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE", dir_okay=False, help="Write a page with the curves and the worst images.")
    ] = None,
    reference: Annotated[bool, Option("--reference", help="Run the PyTorch reference too, and compare.")] = False,
    picture: Annotated[
        Path | None, Option(metavar="PNG", help="For the worst image. [default: beside --json, or worst-image.png]")
    ] = None,
    emulate: Annotated[bool, Option("--emulate", help="Compute with the bundle's own rounding, on the CPU.")] = False,
    precision: PrecisionOption = "auto",
    large: LargeOption = "shrink",
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    allow_standin: StandinOption = False,
) -> None:
    """Measure accuracy on data sets, and choose a threshold."""
    from imlvit_deploy import Runtime
    from imlvit_deploy.commands.evaluate import job
    from imlvit_deploy.commands.evaluate.comparison import write_most_changed
    from imlvit_deploy.commands.evaluate.data.polarity import settle_polarity
    from imlvit_deploy.commands.evaluate.data.sources import read_datasets
    from imlvit_deploy.commands.evaluate.output.data_files import write_csv, write_json
    from imlvit_deploy.commands.evaluate.output.page import write_page
    from imlvit_deploy.commands.evaluate.run import Settings
    from imlvit_deploy.system.environment import require_reference

    if emulate:
        if backend != "auto" or device not in ("auto", "cpu") or precision != "auto":
            raise InputError("--emulate sets the back end, device and precision itself. Leave those options out.")
        backend, device = "emulated", "cpu"
    if reference:
        require_reference("--reference")
    picture = picture or (json.with_suffix(".worst.png") if json else Path("worst-image.png"))

    sets = read_datasets(datasets or [], images, masks, authentic or [], mask_suffix)
    job.require_samples(sets)
    settle_polarity(sets, tampered or [])
    bundles = job.find_bundles(bundle or [], allow_standin, large)
    _check_outputs(json, csv, report, picture if reference else None, [file for one in sets for file in one.files()])

    open_runtime = partial(
        Runtime,
        backend=backend,
        device=device,
        threads=threads,
        large=large,
        threshold=threshold,
        precision=precision,
        allow_standin=allow_standin,
    )
    settings = Settings(false_alarms, robustness, examples=report is not None)
    with progress(len(bundles) * sum(len(one.samples) for one in sets)) as advance:
        outcomes = job.evaluate_all(bundles, open_runtime, sets, settings, reference, advance)
    evaluations = [outcome.evaluation for outcome in outcomes]

    if json:
        write_json(json, evaluations)
    if csv:
        write_csv(csv, evaluations)
    if report:
        write_page(report, outcomes)
    changed = write_most_changed(picture, [outcome.most_changed for outcome in outcomes])
    _print_evaluations(evaluations)
    if changed:
        say(f"The image that changed most is {changed}: see {picture}")
    if report:
        say(f"The report is {report}")
    if failures := job.failures(evaluations, min_f1):
        say("\n".join(f"Error: {failure}" for failure in failures), error=True)
        raise Exit(1)


def _check_outputs(
    json: Path | None, csv: Path | None, report: Path | None, picture: Path | None, inputs: list[Path]
) -> None:
    from imlvit_deploy.commands.evaluate.output.data_files import is_earlier_csv

    check_writable(json, *inputs)
    check_writable(report, *inputs, kind="html")
    check_writable(picture, *inputs, kind="png")
    if not (csv and csv.is_file() and csv.stat().st_size):
        check_writable(csv, *inputs)
    elif any(file.exists() and csv.samefile(file) for file in inputs):
        raise InputError(f"Writing {csv} would overwrite an input.")
    elif not is_earlier_csv(csv):
        raise InputError(f"{csv} exists and is not an earlier CSV result. Choose another name.")
    outputs = [path.resolve() for path in (json, csv, report, picture) if path]
    if len(set(outputs)) < len(outputs):
        raise InputError("--json, --csv, --report and --picture each need a file of their own.")


def _print_evaluations(evaluations: Sequence["Evaluation"]) -> None:
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE
    from imlvit_deploy.commands.evaluate.output import tables

    if any(evaluation.standin for evaluation in evaluations):
        notice(STANDIN_NOTICE)
    several = len(evaluations) > 1
    for evaluation in {evaluation.dataset: evaluation for evaluation in evaluations}.values():
        _print_left_out(evaluation, f" of {evaluation.dataset}" if several else "")
    if several:
        table(*tables.summary_table(evaluations))
    else:
        say(f"{evaluations[0].bundle} in {evaluations[0].backend}: {tables.counts_text(evaluations[0])}\n")
        table(*tables.metrics_table(evaluations[0]))

    for evaluation in evaluations:
        sentences = [] if several else tables.threshold_sentences(evaluation)
        sentences += tables.screening_sentences(evaluation)
        if evaluation.reference:
            sentences.append(f"Against the reference, at worst: {evaluation.reference.parity}")
        if sentences:
            say(f"\n{tables.label(evaluation, evaluations)}:" if several else "")
            say("\n".join(sentences))
    if evaluations[0].robustness:
        say()
        table(*tables.robustness_table(evaluations))
    for ran_in, own in dict.fromkeys((evaluation.precision, evaluation.bundle_precision) for evaluation in evaluations):
        if ran_in != own:
            say(f"\nThis run computed in {ran_in}. To see what {own} costs, run it with --emulate.")


def _print_left_out(evaluation: "Evaluation", of_set: str) -> None:
    for skipped in evaluation.skipped[:LEFT_OUT_SHOWN]:
        say(f"Left out {skipped.image}{of_set}: {skipped.reason}")
    if len(evaluation.skipped) > LEFT_OUT_SHOWN:
        say(f"Left out {len(evaluation.skipped) - LEFT_OUT_SHOWN} more{of_set}. --json and --csv list them all.")
