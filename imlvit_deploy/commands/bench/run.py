"""The `bench` command's measurements."""

import logging
import platform
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from imlvit_deploy.backends import select
from imlvit_deploy.bundle.folder import Bundle, Probe
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.commands.bench.runners import ReferenceRunner, Runner, RuntimeRunner
from imlvit_deploy.commands.bench.worker import Worker, free_gpu_memory, peak_memory
from imlvit_deploy.errors import BackendError, InputError, ParityError
from imlvit_deploy.model.config import Size
from imlvit_deploy.system.environment import cores, processor, require_reference, versions

FEWEST_RUNS, MOST_RUNS = 2, 1000
log = logging.getLogger(__name__)


def machine() -> dict[str, Any]:
    hardware = {"processor": processor(), "cores": cores(), "system": f"{platform.system()} {platform.machine()}"}
    return {"hardware": hardware, "versions": versions()}


def percentiles(seconds: Any) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90, 99)}


def benchmark(
    bundle: Bundle,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    size: Size | None = None,
    seconds: float = 15,
) -> dict[str, Any]:
    size = size or bundle.sizes[-1]
    if not bundle.sizes[-1].holds(*size):
        raise InputError(f"--size must fit the canvas of {bundle.sizes[-1]}.")
    probe = bundle.probes(bundle.size_for(*size))[0]
    choices, gpu = select(backend, device)
    report = {"bundle": bundle.manifest.name, "standin": bundle.manifest.standin, "size": str(size), **machine()}
    rows: list[dict[str, Any]] = []
    unusable, missed = {}, []

    def attempt(name: str, factory: Callable[[], Runner], on_gpu: bool) -> None:
        log.info("Timing %s", name)
        with closing(Worker(name)) as worker:
            free = free_gpu_memory(gpu) if on_gpu else 0
            row = _measure(worker, factory, probe, size, seconds)
            rows.append(row | {"gpu_memory_bytes": free - free_gpu_memory(gpu) if row["device"] != "cpu" else None})

    for choice in choices:
        try:
            with closing(choice.open(gpu, threads)) as opened:
                report["hardware"] |= {"gpu": opened.hardware} if choice.on_gpu else {}
            factory = partial(RuntimeRunner, bundle.path, choice.name, device, threads)
            attempt(choice.name, factory, choice.on_gpu)
        except (BackendError, ParityError) as error:
            unusable[choice.name] = str(error)
            missed += [choice.name] * isinstance(error, ParityError)
    if not rows:
        raise BackendError(" ".join(f"Can't use {name}: {cause}" for name, cause in unusable.items()))
    missed += [row["name"] for row in rows if not Parity(**row["parity"]).passes(bundle.manifest.precision)]
    try:
        require_reference("Timing the reference")
        best = rows[0]["device"]
        attempt("reference", partial(ReferenceRunner, bundle.path, best, threads), best != "cpu")
    except BackendError as error:
        unusable["reference"] = str(error)
    baseline = next((row["latency_ms"]["p50"] for row in rows if row["name"] == "reference"), None)
    for row in rows:
        row["speedup"] = baseline and baseline / row["latency_ms"]["p50"]
    return report | {"results": rows, "unusable": unusable, "missed_parity": missed}


def _measure(worker: Worker, factory: Callable[[], Runner], probe: Probe, size: Size, seconds: float) -> dict[str, Any]:
    image = np.ascontiguousarray(probe.image[: size.height, : size.width])
    row = {"name": worker.name, **worker.start(factory, [image])}
    parity = Parity.between(worker.call("predict", [probe.image])[0], probe.probability)  # This warms it up, too.
    samples: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < FEWEST_RUNS or (time.perf_counter() < deadline and len(samples) < MOST_RUNS):
        samples.append(worker.call("sample", [image]))
    compute, latency = np.transpose(samples)
    return row | {
        "runs": len(samples),
        "compute_ms": percentiles(compute),
        "latency_ms": percentiles(latency),
        "images_per_second": worker.call("throughput", image, len(samples)) or len(samples) / float(latency.sum()),
        "peak_memory_bytes": worker.run(peak_memory),
        "parity": asdict(parity),
    }
