"""The `bench` command's options and printing."""

import re
from typing import Annotated, Any

from typer import Option

from imlvit_deploy.cli.console import notice, progress, say, table
from imlvit_deploy.cli.options import (
    BackendOption,
    BundleOption,
    DeviceOption,
    JsonOption,
    ThreadsOption,
    check_writable,
)
from imlvit_deploy.errors import InputError, ParityError
from imlvit_deploy.model.config import Size

BENCH_LABELS = (
    *("", "precision", "runs", "compute p50/p90/p99, ms", "array to mask p50/p90/p99, ms", "images/s", "speed-up"),
    *("load, s", "peak RAM, GB", "GPU memory, GB", "mean error", "largest error", "mask flipped"),
)


def bench(
    bundle: BundleOption = None,
    json: JsonOption = None,
    size: Annotated[str | None, Option(metavar="WxH", help="The image size. [default: the canvas]")] = None,
    seconds: Annotated[float, Option(min=0, help="How long to sample each back end for.")] = 15,
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
) -> None:
    """Time the reference and each usable back end."""
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE, Bundle, find_bundle
    from imlvit_deploy.bundle.manifest import MANIFEST
    from imlvit_deploy.commands.bench.run import benchmark
    from imlvit_deploy.system.files import write_json

    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", size or "")
    if size and not sides:
        raise InputError(f"--size takes a width and a height, as in 384x256, not {size!r}.")
    opened = Bundle(find_bundle(bundle))
    check_writable(json, opened.path / MANIFEST)
    with progress():
        report = benchmark(
            opened, backend, device, threads, Size(int(sides[2]), int(sides[1])) if sides else None, seconds
        )
    if json:
        write_json(json, report)
    if report["standin"]:
        notice(STANDIN_NOTICE)
    hardware = report["hardware"]
    where = hardware.get("gpu", hardware["processor"])
    say(f"{report['bundle']}, {report['size']}, on {where}, {hardware['cores']} cores\n")
    header, *rows = zip(BENCH_LABELS, *map(_bench_column, report["results"]), strict=True)
    table(header, rows)
    say()
    for name, cause in report["unusable"].items():
        say(f"Not timed: {name}. {cause}")
    if report["missed_parity"]:
        raise ParityError(f"{', '.join(report['missed_parity'])} missed parity.")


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
