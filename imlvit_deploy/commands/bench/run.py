"""The `bench` command's measurements."""

import io
import logging
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from imlvit_deploy.backends import select
from imlvit_deploy.backends.base import Options
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import REFERENCE
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.bundle.probes import Probe
from imlvit_deploy.commands.bench.process import RunnerProcess, free_gpu_memory, peak_memory
from imlvit_deploy.commands.bench.runners import ReferenceRunner, Runner, RuntimeRunner
from imlvit_deploy.commands.bench.steps import median_milliseconds
from imlvit_deploy.errors import BackendError, BundleError, InputError, ParityError
from imlvit_deploy.images.read import EncodedImage, in_memory, read_photo
from imlvit_deploy.model.config import Size
from imlvit_deploy.system.environment import cores, processor, require_reference, versions
from imlvit_deploy.system.files import digest

FEWEST_RUNS, MOST_RUNS = 2, 1000
MOST_IMAGES = 16
log = logging.getLogger(__name__)


class Workload(NamedTuple):
    name: str
    files: list[EncodedImage]
    """The runs take them in turn."""
    probe: Probe
    """For parity."""


def machine() -> dict[str, Any]:
    hardware = {"processor": processor(), "cores": cores(), "system": f"{platform.system()} {platform.machine()}"}
    return {"hardware": hardware, "versions": versions()}


def percentiles(seconds: Any) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90, 99)}


def workload_of_size(bundle: Bundle, size: Size | None) -> Workload:
    """A probe, cropped to this size and saved as a JPEG."""
    size = size or bundle.sizes[-1]
    if not bundle.sizes[-1].holds(*size):
        raise InputError(f"--size must fit the canvas of {bundle.sizes[-1]}.")
    content = io.BytesIO()
    Image.fromarray(bundle.probes(bundle.sizes[-1])[0].image[: size.height, : size.width]).save(
        content, "JPEG", quality=92
    )
    return Workload(
        str(size), [EncodedImage(content.getvalue(), "a probe")], bundle.probes(bundle.size_for(*size), padded=False)[0]
    )


def workload_of_files(bundle: Bundle, paths: Sequence[Path]) -> Workload:
    """A spread of the user's own images."""
    files = [in_memory(path) for path in paths[:: -(-len(paths) // MOST_IMAGES)]]
    sizes = [read_photo(file).pixels.shape for file in files]
    return Workload(f"{len(files)} images ({digest(sizes)[:8]})", files, bundle.probes(bundle.sizes[-1])[0])


def benchmark(
    bundle: Bundle,
    workload: Workload,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    precision: str = "auto",
    seconds: float = 15,
) -> dict[str, Any]:
    choices, gpu = select(backend, device)
    report = {"bundle": bundle.manifest.name, "standin": bundle.manifest.standin, "size": workload.name, **machine()}
    rows: list[dict[str, Any]] = []
    unusable, missed = {}, []

    def attempt(name: str, factory: Callable[[], Runner], on_gpu: bool) -> None:
        log.info("Timing %s", name)
        with closing(RunnerProcess(name)) as process:
            free = free_gpu_memory(gpu) if on_gpu else 0
            row = _measure(process, factory, workload, seconds)
            rows.append(row | {"gpu_memory_bytes": free - free_gpu_memory(gpu) if row["device"] != "cpu" else None})

    for choice in choices:
        try:
            if error := choice.unavailable(Options(gpu, threads)):
                raise error
            attempt(
                choice.name, partial(RuntimeRunner, bundle.path, choice.name, device, threads, precision), choice.on_gpu
            )
            report["hardware"] |= {"gpu": rows[-1]["hardware"]} if choice.on_gpu else {}
        except (BackendError, ParityError) as error:
            unusable[choice.name] = str(error)
            missed += [choice.name] * isinstance(error, ParityError)
    if not rows:
        raise BackendError(" ".join(f"Can't use {name}: {cause}" for name, cause in unusable.items()))
    for row in rows:
        if not Parity(**row["parity"]).allowing_for(bundle.manifest.steepness).passes(bundle.manifest.precision):
            missed.append(row["name"])
    try:
        require_reference("Timing the reference")
        bundle.file(REFERENCE, "Timing the reference")
        best = rows[0]["device"]
        attempt("reference", partial(ReferenceRunner, bundle.path, best, threads), best != "cpu")
    except (BackendError, BundleError) as error:
        unusable["reference"] = str(error)
    reference = next((row["latency_ms"]["p50"] for row in rows if row["name"] == "reference"), None)
    for row in rows:
        row["speedup"] = reference and reference / row["latency_ms"]["p50"]
    return report | {"results": rows, "unusable": unusable, "missed_parity": missed}


def _measure(
    process: RunnerProcess, factory: Callable[[], Runner], workload: Workload, seconds: float
) -> dict[str, Any]:
    files, probe = workload.files, workload.probe
    row = {"name": process.name, **process.start(factory, [probe.image])}
    probability = process.call("predict_canvas", probe.image)  # This warms it up, too.
    process.call("warm_up", files)
    samples: list[tuple[float, dict[int, dict[str, float]]]] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < FEWEST_RUNS or (time.perf_counter() < deadline and len(samples) < MOST_RUNS):
        samples.append(process.call("sample", files[len(samples) % len(files)]))
    latency = [sample[0] for sample in samples]
    steps = {batch: [sample[1][batch] for sample in samples] for batch in samples[0][1]}
    return row | {
        "runs": len(samples),
        "compute_ms": percentiles([sample["compute"] for sample in steps[1]]),
        "latency_ms": percentiles(latency),
        "steps_ms": {str(batch): median_milliseconds(timed) for batch, timed in steps.items()},
        "images_per_second": process.call("throughput", files, len(samples)) or len(samples) / sum(latency),
        "peak_memory_bytes": process.run(peak_memory),
        "parity": asdict(Parity.between(probability, probe.probability)),
    }
