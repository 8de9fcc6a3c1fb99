"""The commands that take users' images: predict and evaluate."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from imlvit_deploy.cli.console import notice, progress, say, table
from imlvit_deploy.cli.options import (
    BackendOption,
    BundleOption,
    DeviceOption,
    JsonOption,
    LargeOption,
    StandinOption,
    ThreadsOption,
    check_writable,
)

RAY_ADDRESS = re.compile(r"auto|local|\w+://.+|[\w.\[\]:-]+:\d+")
METRICS = {
    "f1": "Pixel F1",
    "iou": "IoU",
    "auc": "AUC",
    "edge_f1": "F1 in the edge band",
    "authentic_flagged_area": "Flagged area of authentic images",
}


class OptionalRayAddress(TyperCommand):
    """Typer has no options with optional values, so a `--ray` with no address after it gets `local`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], ""]
        filled = [
            "--ray=local" if word == "--ray" and not RAY_ADDRESS.fullmatch(after) else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, filled)


def predict(
    paths: Annotated[list[Path], Argument(metavar="PATH...", readable=False, help="Images, and folders to search.")],
    output: Annotated[Path, Option(metavar="DIR", help="Where masks, results.jsonl and report.html go.")],
    bundle: BundleOption = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write float32 .npy files.")] = False,
    overlay: Annotated[bool, Option("--overlay", help="Also write heat maps on the photos.")] = False,
    large: LargeOption = "shrink",
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray: a cluster's, or a local one.")] = None,
    allow_standin: StandinOption = False,
) -> None:
    """Write a mask for each image, and a report. Run it again to finish what is left."""
    from imlvit_deploy.bundle import STANDIN_NOTICE, find_bundle
    from imlvit_deploy.folder import REPORT
    from imlvit_deploy.folder.job import Processor, find_inputs, run_job
    from imlvit_deploy.folder.outputs import Record, process
    from imlvit_deploy.runtime import Runtime

    found = find_inputs(paths, output)
    kinds = ["mask", *["probability"] * probabilities, *["overlay"] * overlay]
    settings: dict[str, Any] = {"device": device, "threads": threads, "large": large, "allow_standin": allow_standin}
    with progress(len(found.images)) as advance, ExitStack() as stack:
        processor: Processor
        if ray:
            from imlvit_deploy.folder.cluster import Cluster

            cluster = stack.enter_context(Cluster(ray, find_bundle(bundle), backend, settings))
            opened, processor = cluster.bundle, cluster.process
        else:
            runtime = stack.enter_context(Runtime(find_bundle(bundle), backend, **settings))
            opened, processor = runtime.bundle, partial(process, runtime)

        def on_record(record: Record) -> None:
            advance()
            if "error" in record:
                say(record["error"], error=True)

        summary = run_job(found, output, opened, processor, (large, backend, device), kinds, on_record)
    if opened.manifest.standin:
        notice(STANDIN_NOTICE)
    if found.others:
        say(f"Passed over {found.others} files that are not images, such as {', '.join(found.examples)}.")
    say(f"{summary.done} done, {summary.reused} reused, {summary.failed} failed. See {output / REPORT}")
    if summary.failed:
        raise Exit(1)


def evaluate(
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A folder with Tp/ and Gt/, or a JSON list.")],
    bundle: BundleOption = None,
    json: JsonOption = None,
    reference: Annotated[bool, Option("--reference", help="Run the PyTorch reference too, and compare.")] = False,
    picture: Annotated[
        Path | None, Option(metavar="PNG", help="For the worst image. [default: beside --json, or worst-image.png]")
    ] = None,
    large: LargeOption = "shrink",
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    allow_standin: StandinOption = False,
) -> None:
    """Measure accuracy on a data set."""
    from imlvit_deploy.bundle import STANDIN_NOTICE, find_bundle
    from imlvit_deploy.environment import require_reference
    from imlvit_deploy.evaluation import run
    from imlvit_deploy.evaluation.dataset import read_dataset
    from imlvit_deploy.files import write_atomically, write_json
    from imlvit_deploy.images.overlay import encode
    from imlvit_deploy.manifest import MANIFEST
    from imlvit_deploy.runtime import Runtime

    data, bundle = read_dataset(dataset), find_bundle(bundle)
    picture = picture or (json.with_suffix(".worst.png") if json else Path("worst-image.png"))
    check_writable(json, dataset, bundle / MANIFEST)
    if reference:
        require_reference("--reference")
        check_writable(picture, *(path for sample in data.samples for path in (sample.image, sample.mask) if path))
    with (
        progress(len(data.samples)) as advance,
        Runtime(bundle, backend, device=device, threads=threads, large=large, allow_standin=allow_standin) as runtime,
    ):
        comparison = None
        if reference:
            from imlvit_deploy.reference.bundled import Reference

            comparison = run.Comparison(Reference(runtime.bundle, runtime.device, large))
        report = run.evaluate(runtime, data, comparison, advance)
    if json:
        write_json(json, report)
    if report["standin"]:
        notice(STANDIN_NOTICE)
    _print_evaluation(report, runtime.bundle.manifest.precision)
    if comparison:
        write_atomically(picture, encode(comparison.picture, ".png"))
        say(f"The image that changed most is {comparison.worst}: see {picture}")


def _print_evaluation(report: dict[str, Any], precision: str) -> None:
    from imlvit_deploy.parity import Parity

    for skipped in report["skipped"]:
        say(f"Left out {skipped['image']}: {skipped['reason']}")
    counts = ", ".join(f"{count} {kind}" for kind, count in report["counts"].items())
    say(f"{report['bundle']} in {report['backend']}: {counts}, {len(report['unused_masks'])} masks with no image\n")
    columns = {report["precision"]: report}
    if "reference" in report:
        columns |= {"reference": report["reference"], "change": report["reference"]["change"]}
    table(
        ("", *columns),
        (
            (label, *("-" if c[key] is None else f"{c[key]:.4f}" for c in columns.values()))
            for key, label in METRICS.items()
        ),
    )
    if report["precision"] != precision:
        say(f"\nThis back end computes in {report['precision']}. To see what {precision} costs, run this on the GPU.")
    if "reference" in report:
        say(f"\nAgainst the reference, at worst: {Parity(**report['reference']['parity'])}")
