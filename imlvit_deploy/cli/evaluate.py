"""The `evaluate` command's options and printing."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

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

METRICS = {
    "f1": "Pixel F1",
    "iou": "IoU",
    "auc": "AUC",
    "edge_f1": "F1 in the edge band",
    "authentic_flagged_area": "Flagged area of authentic images",
}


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
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE, find_bundle
    from imlvit_deploy.bundle.manifest import MANIFEST
    from imlvit_deploy.commands.evaluate import run
    from imlvit_deploy.commands.evaluate.dataset import read_dataset
    from imlvit_deploy.images.overlay import encode
    from imlvit_deploy.runtime.runtime import Runtime
    from imlvit_deploy.system.environment import require_reference
    from imlvit_deploy.system.files import write_atomically, write_json

    data, bundle = read_dataset(dataset), find_bundle(bundle)
    picture = picture or (json.with_suffix(".worst.png") if json else Path("worst-image.png"))
    check_writable(json, dataset, bundle / MANIFEST)
    if reference:
        require_reference("--reference")
        inputs = [path for sample in data.samples for path in (sample.image, sample.mask) if path]
        check_writable(picture, *inputs, kind="png")
    with (
        progress(len(data.samples)) as advance,
        Runtime(bundle, backend, device=device, threads=threads, large=large, allow_standin=allow_standin) as runtime,
    ):
        comparison = None
        if reference:
            from imlvit_deploy.runtime.reference import Reference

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
    from imlvit_deploy.bundle.parity import Parity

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
