"""This toolkit against the other ways to run IML-ViT, from array to mask, with each one's error beside its time.

On a CPU the contenders take turns, so that a busy moment slows all alike. On a GPU each runs alone, and the results are
saved after each, since together they would not fit.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import DOCS, RESULTS, kept_bundle, record
from benchmarks.rivals import OpenVinoDefaultsRunner, PlainRunner, TorchRunner, export_plain, product_rate
from imlvit_deploy import ImlVitError
from imlvit_deploy.backends import select
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.cli.console import table
from imlvit_deploy.commands.bench.process import RunnerProcess, free_gpu_memory, peak_memory
from imlvit_deploy.commands.bench.runners import Runner, RuntimeRunner
from imlvit_deploy.images.synthetic import synthetic_photo
from imlvit_deploy.model.config import Size

SIZES = {"cpu": (Size(256, 384), Size(683, 1024)), "cuda": (Size(256, 384), Size(1024, 1024))}
OURS = "ours"

Contenders = dict[str, Callable[[], Callable[[], Runner]]]
"""Calling one exports what it needs, and gives what starts it in its own process."""


def on_a_cpu(bundle: Bundle) -> Contenders:
    def ours(exported_as: Any, backend: str, **options: str) -> Callable[[], Runner]:
        return partial(RuntimeRunner, kept_bundle("sam", exported_as), backend, **options)

    plain = partial(export_plain, bundle, "fp32", 1)
    return {
        f"{OURS}, fp16 bundle": partial(ours, "fp16", "openvino"),
        f"{OURS}, bf16 bundle": partial(ours, "bf16", "openvino"),
        f"{OURS}, int8 bundle": partial(ours, "int8", "openvino"),
        f"{OURS}, fp32": partial(ours, "fp16", "openvino", precision="fp32"),
        f"{OURS}, fp32, ONNX Runtime": partial(ours, "fp16", "onnxruntime-cpu"),
        "plain, OpenVINO's defaults": lambda: partial(OpenVinoDefaultsRunner, plain(False)),
        "SDPA, OpenVINO's defaults": lambda: partial(OpenVinoDefaultsRunner, plain(True)),
        "plain, fp32, OpenVINO": lambda: partial(PlainRunner, plain(False), "openvino"),
        "SDPA, fp32, OpenVINO": lambda: partial(PlainRunner, plain(True), "openvino"),
        "plain, fp32, ONNX Runtime": lambda: partial(PlainRunner, plain(False), "onnxruntime-cpu"),
    }


def on_a_gpu(bundle: Bundle, batch: int) -> Contenders:
    def plain(backend: str, with_sdpa: bool) -> Callable[[], Runner]:
        return partial(PlainRunner, export_plain(bundle, "fp16", batch, with_sdpa), backend)

    found: Contenders = {}
    for name in (choice.name for choice in select("auto", "cuda")[0] if not choice.unavailable()):
        found[f"{OURS}, {name}"] = partial(partial, RuntimeRunner, bundle.path, name, "cuda")
        if name != "torch":
            found |= {f"SDPA, {name}": partial(plain, name, True), f"plain, {name}": partial(plain, name, False)}
    found["SDPA, torch.compile"] = partial(partial, TorchRunner, bundle.path, "fp16", "cuda", compiled=True)
    if batch == 1:  # Its scores take 400 MB for each image.
        found["plain, torch eager"] = partial(partial, TorchRunner, bundle.path, "fp16", "cuda", compiled=False)
    return found


def measure(
    contenders: Contenders, cases: list[tuple[list[np.ndarray], np.ndarray]], rounds: int, device: str
) -> dict[str, Any]:
    """Each case is a batch of images, and the reference's answer for them."""
    rows: dict[str, Any] = {}
    with ExitStack() as stack:
        processes = {}
        for name, prepare in contenders.items():
            print(f"Starting {name}", flush=True)
            try:
                factory = prepare()
                if name.startswith(OURS):  # Once to build and pass the gate; load time is that of later starts.
                    with closing(RunnerProcess(name)) as first:
                        first.start(factory, cases[-1][0])
                        first.call("load", cases[0][0])
                free = free_gpu_memory(None) if device == "cuda" else 0
                process = stack.enter_context(closing(RunnerProcess(name)))
                row = process.start(factory, cases[-1][0])
                parities = [Parity.between(process.call("predict", images)[-1], expected) for images, expected in cases]
            except ImlVitError as error:
                rows[name] = {"failed": str(error)}
                continue
            row["gpu_memory_bytes"] = free - free_gpu_memory(None) if device == "cuda" else None
            processes[name], rows[name] = process, row | {"parity": asdict(Parity.worst(parities)), "seconds": {}}
        for images, _ in cases:
            size = str(Size(*images[0].shape[:2]))
            print(f"Timing {size}", flush=True)
            times: dict[str, list[float]] = {name: [] for name in processes}
            for _ in range(rounds):
                for name, process in processes.items():
                    time.sleep(0.3 * (device == "cpu"))  # The last contender's threads spin for a moment.
                    times[name].append(process.call("latency", images))
            for name, samples in times.items():
                rows[name]["seconds"][size] = statistics.median(samples)
        for name, process in processes.items():
            rows[name]["peak_memory_bytes"] = process.run(peak_memory)
    return rows


def show(rows: dict[str, Any], title: str, chart: Path) -> None:
    from matplotlib.figure import Figure

    for name in [name for name, row in rows.items() if "failed" in row]:
        print(f"{name} failed: {rows[name]['failed']}")
    rows = {name: row for name, row in rows.items() if "failed" not in row}
    sizes = list(next(iter(rows.values()))["seconds"])
    lines = [
        (
            *(name, row["precision"], *(f"{1000 * seconds:.1f}" for seconds in row["seconds"].values())),
            *(f"{row['load_seconds']:.1f}", f"{(row['peak_memory_bytes'] or 0) / 1e9:.2f}", Parity(**row["parity"])),
        )
        for name, row in rows.items()
    ]
    table(("", "computes in", *(f"{size}, ms" for size in sizes), "load, s", "peak RAM, GB", "error"), lines)
    names = sorted(rows, key=lambda name: -rows[name]["seconds"][sizes[-1]])
    colours = ["#1769aa" if name.startswith(OURS) else "#aaaaaa" for name in names]
    figure = Figure((9, 1 + 0.28 * len(names)), layout="constrained")
    figure.suptitle(title)
    for axes, size in zip(figure.subplots(1, len(sizes), sharey=True), sizes, strict=True):
        bars = axes.barh(names, [1000 * rows[name]["seconds"][size] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.4g", padding=2)
        axes.set_title(size, fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(chart, dpi=90)


def main() -> None:
    from imlvit_deploy.runtime.reference import (
        Reference,
    )  # Not at the top: every contender's process imports this file.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=1, help="on a GPU")
    parser.add_argument("--only", default="", help="the contenders with this in their name; on a GPU, others are kept")
    options = parser.parse_args()
    device, batch = options.device, options.batch
    if device == "cpu":
        from benchmarks.photos import landscape

        bundle = Bundle(kept_bundle("sam"))
        contenders, images = on_a_cpu(bundle), [landscape(size) for size in SIZES[device]]
    else:  # Speed does not depend on the weights there, and the machine needs no download.
        bundle = Bundle(kept_bundle("standin", batch=batch))
        contenders, images = on_a_gpu(bundle, batch), [synthetic_photo(*size, seed=100) for size in SIZES[device]]
    contenders = {name: prepare for name, prepare in contenders.items() if options.only in name}
    reference = Reference(bundle)
    cases = [([image] * batch, reference.predict(image).probability) for image in images]
    del reference
    name = "peers-cpu" if device == "cpu" else f"peers-cuda-b{batch}"
    saved = RESULTS / f"{name}.json"
    report = json.loads(saved.read_text()) if device == "cuda" and saved.exists() else {"contenders": {}}
    with closing(RunnerProcess("matrix product")) as process:
        report["product_flops_per_second"] = process.run(product_rate, "fp32" if device == "cpu" else "fp16", device)
    report["rounds"] = 5 if device == "cpu" else 50
    for group in [contenders] if device == "cpu" else [{key: value} for key, value in contenders.items()]:
        report["contenders"] |= measure(group, cases, report["rounds"], device)
        record(name, report)
    show(report["contenders"], f"Milliseconds from array to mask on {device}, batch {batch}", DOCS / f"{name}.png")


if __name__ == "__main__":
    main()
