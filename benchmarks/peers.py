"""This toolkit against the other ways to run IML-ViT: array to mask, at equal precision, interleaved in one run."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import DOCS, record, standin_bundle
from benchmarks.rivals import AsItIsRunner, TorchRunner, counted_flops, export_as_it_is, product_rate
from imlvit_deploy import ImlVitError
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.cli.console import table
from imlvit_deploy.commands.bench.runners import Runner, RuntimeRunner
from imlvit_deploy.commands.bench.worker import Worker, free_gpu_memory, peak_memory
from imlvit_deploy.commands.doctor import backends
from imlvit_deploy.images.synthetic import synthetic_photo
from imlvit_deploy.model.config import Size

SIZES = (Size(256, 384), Size(600, 800), Size(1024, 1024))
OURS = "imlvit-deploy"


def contenders(bundle: Bundle, scratch: Path, device: str, batches: list[int]) -> dict[str, Callable[[], Runner]]:
    precision = bundle.manifest.precision
    wanted = ["tensorrt", "tensorrt-rtx", "torch", "onnxruntime-cuda"] if device == "cuda" else ["openvino"]
    wanted += ["onnxruntime-cpu"] * (device == "cpu" and precision == "fp32")  # It has no bf16 on a CPU.
    present = [finding.subject for finding in backends() if finding.usable and finding.subject in wanted]
    plain = export_as_it_is(bundle, scratch / "plain", precision if device == "cuda" else "fp32", batches)
    found: dict[str, Callable[[], Runner]] = {}
    for name in present:
        found[f"{OURS}, {name}"] = partial(RuntimeRunner, bundle.path, name, device)
        if name != "torch":
            found[f"as it is, {name}"] = partial(AsItIsRunner, plain, name, device)
    found["PyTorch eager"] = partial(TorchRunner, bundle.path, precision, device, compiled=False)
    if device == "cuda":
        found["torch.compile, SDPA, CUDA graphs"] = partial(TorchRunner, bundle.path, precision, device, compiled=True)
    return found


def measure(bundle: Bundle, scratch: Path, device: str, batches: list[int], rounds: int) -> dict[str, Any]:
    from imlvit_deploy.runtime.reference import (
        Reference,
    )  # Not at the top: every contender's process imports this file.

    images = {size: synthetic_photo(*size, seed=100) for size in SIZES}
    reference = Reference(bundle)
    expected = {size: reference.predict(image).probability for size, image in images.items()}
    cases = [(size, batch) for batch in batches for size in SIZES]
    rows: dict[str, dict[str, Any]] = {}
    failed, workers = {}, {}
    with ExitStack() as stack:
        for name, factory in contenders(bundle, scratch, device, batches).items():
            print(f"Starting {name}", flush=True)
            try:
                if name.startswith(OURS):  # Once to build and pass the gate; load time is that of later starts.
                    with closing(Worker(name)) as first:
                        first.start(factory, [images[SIZES[-1]]])
                free = free_gpu_memory(None) if device == "cuda" else 0
                worker = stack.enter_context(closing(Worker(name)))
                row = worker.start(factory, [images[SIZES[-1]]]) | {"gpu_memory_bytes": {}}
                parities = []
                for size, batch in cases * 2:
                    parities.append(Parity.between(worker.call("predict", [images[size]] * batch)[-1], expected[size]))
                    if device == "cuda" and size == SIZES[-1]:
                        row["gpu_memory_bytes"].setdefault(f"b{batch}", free - free_gpu_memory(None))
            except ImlVitError as error:
                failed[name] = str(error)
            else:
                workers[name], rows[name] = worker, row | {"parity": asdict(Parity.worst(parities)), "seconds": {}}
        ceiling = stack.enter_context(closing(Worker("matrix product")))
        rate = 0.0
        for size, batch in cases:
            print(f"Timing {size} at batch {batch}", flush=True)
            rate = max(rate, ceiling.run(product_rate, bundle.manifest.precision, device))
            for _ in range(rounds):
                for name, worker in workers.items():
                    time.sleep(0.3 * (device == "cpu"))  # The last contender's threads spin for a moment.
                    seconds = worker.call("latency", [images[size]] * batch)
                    rows[name]["seconds"].setdefault(f"{size} b{batch}", []).append(seconds)
        for name, worker in workers.items():
            rows[name]["peak_memory_bytes"] = worker.run(peak_memory)
    flops = counted_flops(bundle)
    for name, row in rows.items():
        row["median_seconds"] = {case: statistics.median(times) for case, times in row.pop("seconds").items()}
        row["share_of_product_rate"] = {
            case: batch * flops[str(bundle.size_for(*size)) if name.startswith(OURS) else "plain"] / seconds / rate
            for (size, batch), (case, seconds) in zip(cases, row["median_seconds"].items(), strict=True)
        }
    return {"rounds": rounds, "product_flops_per_second": rate, "flops": flops, "contenders": rows, "failed": failed}


def show(report: dict[str, Any], title: str, chart: Path) -> None:
    from matplotlib.figure import Figure

    rows = report["contenders"]
    cases = list(next(iter(rows.values()))["median_seconds"])
    peer = {case: min(r["median_seconds"][case] for n, r in rows.items() if not n.startswith(OURS)) for case in cases}
    print(f"\nms (against the fastest peer; share of {report['product_flops_per_second'] / 1e9:.0f} GFLOP/s)")
    table(
        ("", *cases, "load, s", "peak RAM, GB", "largest error"),
        (
            (
                name,
                *(
                    f"{1000 * seconds:.1f} ({peer[case] / seconds:.2f}x; {row['share_of_product_rate'][case]:.0%})"
                    for case, seconds in row["median_seconds"].items()
                ),
                f"{row['load_seconds']:.1f}",
                f"{(row['peak_memory_bytes'] or 0) / 1e9:.2f}",
                f"{row['parity']['largest']:.0e}",
            )
            for name, row in rows.items()
        ),
    )
    for name, cause in report["failed"].items():
        print(f"{name} failed: {cause}")
    names = sorted(rows, key=lambda name: -rows[name]["median_seconds"][cases[0]])
    figure = Figure((10, 2.6 * len(cases) / 3), layout="constrained")
    figure.suptitle(title)
    for axes, case in zip(figure.subplots(len(cases) // 3, 3, sharey=True).flat, cases, strict=True):
        colours = ["#1769aa" if name.startswith(OURS) else "#aaaaaa" for name in names]
        axes.bar_label(
            axes.barh(names, [1000 * rows[n]["median_seconds"][case] for n in names], color=colours),
            fmt="%.4g",
            padding=2,
        )
        axes.set_title(case.replace(" b", ", batch "), fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(chart, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], help="default: fp32 on a CPU, fp16 on a GPU")
    parser.add_argument("--rounds", type=int, help="default: 5 on a CPU, 50 on a GPU")
    options = parser.parse_args()
    device, on_gpu = options.device, options.device == "cuda"
    precision = options.precision or ("fp16" if on_gpu else "fp32")
    if precision == "fp16" and not on_gpu:
        parser.error("a CPU computes in fp32 or bf16")
    batches = [1, 8] if on_gpu else [1]
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Bundle(standin_bundle(Path(scratch, "bundle"), precision=precision, batch=batches[-1]))
        report = measure(bundle, Path(scratch), device, batches, options.rounds or (50 if on_gpu else 5))
    report["backends"] = {finding.subject: finding.detail for finding in backends() if finding.usable}
    record(f"peers-{device}-{precision}", report)
    show(report, f"Milliseconds from array to mask, {precision} on {device}", DOCS / f"peers-{device}-{precision}.png")


if __name__ == "__main__":
    main()
