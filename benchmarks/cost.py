"""The cost sheet beside the plain model's, and what a roofline model makes of them. It needs no GPU.

The model adds up, for each kernel, a launch and the larger of its bytes over the bandwidth and its arithmetic over the
peak. It ignores caches and assumes perfect kernels, so it ranks designs and predicts no real latency.
"""

from typing import Any, NamedTuple

from benchmarks import kept_bundle, record
from benchmarks.rivals import export_plain
from imlvit_deploy.backends.tensorrt_build import RTX, Builder
from imlvit_deploy.backends.tensorrt_log import KernelCost
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.forms import STANDARD
from imlvit_deploy.cli.console import table
from imlvit_deploy.commands.build import build_for
from imlvit_deploy.commands.cost import engine_bytes, kernel_costs

TARGET = "sm89"
LAUNCH_SECONDS = 2e-6
PEER = "plain with SDPA"


class Gpu(NamedTuple):
    bytes_per_second: float
    fp16_flops: float
    int8_flops: float


GPUS = {"RTX 4090": Gpu(1.008e12, 165e12, 660e12), "H100": Gpu(3.0e12, 790e12, 1580e12)}


def modelled_seconds(costs: list[KernelCost], gpu: Gpu) -> float:
    total = 0.0
    for cost in costs:
        peak = gpu.int8_flops if cost.int8 else gpu.fp16_flops
        total += LAUNCH_SECONDS + max(cost.bytes_moved / gpu.bytes_per_second, cost.flops / peak)
    return total


def row(costs: list[KernelCost]) -> dict[str, Any]:
    return {
        "kernels": len(costs),
        "bytes_moved": sum(cost.bytes_moved for cost in costs),
        "flops": sum(cost.flops for cost in costs),
        "modelled_ms": {name: 1000 * modelled_seconds(costs, gpu) for name, gpu in GPUS.items()},
    }


def main() -> None:
    bundle, builder = Bundle(kept_bundle("sam")), Builder(RTX, TARGET)
    rows, disk = {}, {}
    for name, with_sdpa in (("plain", False), (PEER, True)):
        plain = Bundle(export_plain(bundle, "fp16", 1, with_sdpa))
        rows[name] = row(builder.engine(plain, plain.manifest.graphs[0].stages[0]).facts.kernels)
    standard = bundle.graphs(bundle.sizes[-1])["fp16", STANDARD]
    rows["ours, one standard graph"] = row(builder.engine(bundle, standard.stages[0]).facts.kernels)
    for precision in ("fp16", "int8"):
        builds = list(build_for(Bundle(kept_bundle("sam", precision)), TARGET))
        rows |= {f"ours, {precision}, {built.graph.size}": row(kernel_costs(built)) for built in builds}
        disk[precision] = engine_bytes(builds)
    lines = []
    for name, figures in rows.items():
        times = [f"{ms:.2f} ({rows[PEER]['modelled_ms'][gpu] / ms:.2f}x)" for gpu, ms in figures["modelled_ms"].items()]
        lines.append(
            (name, figures["kernels"], f"{figures['bytes_moved'] / 1e9:.2f}", figures["flops"] // 10**9, *times)
        )
    table(("", "kernels", "GB", "GFLOP", *(f"{gpu}, modelled ms" for gpu in GPUS)), lines)
    print(disk)
    record("cost", {"target": TARGET, "graphs": rows, "engine_bytes": disk})


if __name__ == "__main__":
    main()
