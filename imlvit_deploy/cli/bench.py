"""The `bench` command's options and printing."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from imlvit_deploy.cli.console import notice, progress, say, table
from imlvit_deploy.cli.options import (
    BackendOption,
    BundleOption,
    DeviceOption,
    JsonOption,
    PrecisionOption,
    ThreadsOption,
    check_writable,
)
from imlvit_deploy.errors import BackendError, InputError, ParityError
from imlvit_deploy.model.config import Size

BENCH_LABELS = (
    *("", "precision", "runs", "compute p50/p90/p99, ms", "array to mask p50/p90/p99, ms", "images/s", "speed-up"),
    *("load, s", "peak RAM, GB", "GPU memory, GB", "mean error", "largest error", "mask flipped"),
)


def bench(
    bundle: BundleOption = None,
    json: JsonOption = None,
    size: Annotated[str | None, Option(metavar="WxH", help="The image size. [default: the canvas]")] = None,
    images: Annotated[Path | None, Option(metavar="PATH", exists=True, help="Time your own images instead.")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to sample each back end for.")] = 15,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", exists=True, dir_okay=False, help="An earlier --json to compare with.")
    ] = None,
    max_slowdown: Annotated[float, Option(min=0, metavar="SHARE", help="What --baseline allows: 0.1 is 10%.")] = 0.1,
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    precision: PrecisionOption = "auto",
) -> None:
    """Time the reference and each usable back end, and show where the time goes."""
    from imlvit_deploy.bundle.folder import Bundle, find_bundle
    from imlvit_deploy.commands.bench import run
    from imlvit_deploy.commands.bench.baseline import changes, read_baseline
    from imlvit_deploy.commands.predict.discover import discover
    from imlvit_deploy.system.files import write_json

    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", size or "")
    if size and not sides:
        raise InputError(f"--size takes a width and a height, as in 384x256, not {size!r}.")
    if size and images:
        raise InputError("Give --size or --images, not both.")
    opened = Bundle(find_bundle(bundle))
    files = list(map(Path, discover([images]).images)) if images else []
    if images and not files:
        raise InputError(f"There are no images in {images}.")
    check_writable(json, *files, *filter(None, [baseline]))
    if files:
        workload = run.workload_of_files(opened, files)
    else:
        workload = run.workload_of_size(opened, Size(int(sides[2]), int(sides[1])) if sides else None)
    earlier = read_baseline(baseline, workload.name) if baseline else None
    with progress():
        report = run.benchmark(opened, workload, backend, device, threads, precision, seconds)
    if json:
        write_json(json, report)
    _show(report)
    if report["missed_parity"]:
        raise ParityError(f"{', '.join(report['missed_parity'])} missed parity.")
    if earlier:
        found = changes(earlier, report)
        for name, share in found:
            say(f"Against {baseline}, {name} " + ("no longer runs." if share is None else f"takes {share:+.1%}."))
        if slow := [name for name, share in found if share is None or share > max_slowdown]:
            raise BackendError(f"{', '.join(slow)} slowed down by more than {max_slowdown:.0%}.")


def _show(report: dict[str, Any]) -> None:
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE
    from imlvit_deploy.commands.bench.steps import STEPS

    if report["standin"]:
        notice(STANDIN_NOTICE)
    hardware = report["hardware"]
    where = hardware.get("gpu", hardware["processor"])
    say(f"{report['bundle']}, {report['size']}, on {where}, {hardware['cores']} cores\n")
    header, *rows = zip(BENCH_LABELS, *map(_bench_column, report["results"]), strict=True)
    table(header, rows)
    say()
    steps = [
        (f"{row['name']}, batch {batch}", *(f"{times[step]:.2f}" for step in STEPS))
        for row in report["results"]
        for batch, times in row["steps_ms"].items()
        if row["name"] != "reference"
    ]
    table(("ms for each image", *STEPS), steps)
    say()
    for name, cause in report["unusable"].items():
        say(f"Not timed: {name}. {cause}")


def _bench_column(row: dict[str, Any]) -> tuple[str, ...]:
    def gigabytes(key: str) -> str:
        return "-" if row[key] is None else f"{row[key] / 1e9:.2f}"

    def times(key: str) -> str:
        return " / ".join(f"{value:.{0 if value > 100 else 2}f}" for value in row[key].values())

    return (
        *(row["name"], f"{row['precision']} on {row['device']}", row["runs"], times("compute_ms"), times("latency_ms")),
        f"{row['images_per_second']:.2f}",
        f"{row['speedup']:.2f}x" if row["speedup"] else "-",
        *(f"{row['load_seconds']:.1f}", gigabytes("peak_memory_bytes"), gigabytes("gpu_memory_bytes")),
        *(f"{row['parity']['mean']:.1e}", f"{row['parity']['largest']:.1e}", f"{row['parity']['flipped']:.3%}"),
    )
