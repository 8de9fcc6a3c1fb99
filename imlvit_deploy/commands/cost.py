"""The cost sheet: what one image costs in each graph, counted from TensorRT's build log. It needs no GPU."""

from collections.abc import Sequence
from typing import Any

from imlvit_deploy.backends.tensorrt_log import KernelCost
from imlvit_deploy.bundle.manifest import Stage
from imlvit_deploy.bundle.precisions import TYPE_BYTES
from imlvit_deploy.commands.build import Built
from imlvit_deploy.errors import BackendError


def kernel_costs(built: Built) -> list[KernelCost]:
    """Every launch, in order: TensorRT's kernels, and ours between its engines."""
    costs, engines = [], iter(built.engines)
    for step in built.graph.steps:
        if isinstance(step, Stage):
            path, facts = next(engines)
            if not facts.kernels:
                raise BackendError(
                    f"The build log of {path} listed no kernels that could be counted. "
                    "Delete the bundle's engines folder, and build with --target, which uses tensorrt-rtx."
                )
            costs += facts.kernels
        else:
            moved = step.shape.elements_moved() * TYPE_BYTES[step.inputs[0].dtype]
            costs.append(KernelCost("attention", moved, step.shape.flops()))
    return costs


def cost_sheet(builds: Sequence[Built]) -> dict[str, Any]:
    sizes = {}
    for built in builds:
        if built.graph.batch == 1:
            costs = kernel_costs(built)
            sizes[str(built.graph.size)] = {
                "form": built.graph.form,
                "kernels": len(costs),
                "bytes_moved": sum(cost.bytes_moved for cost in costs),
                "flops": sum(cost.flops for cost in costs),
            }
    return {"sizes": sizes, "engine_bytes": engine_bytes(builds)}


def engine_bytes(builds: Sequence[Built]) -> int:
    """On disk. An engine that several sizes share counts once."""
    return sum(path.stat().st_size for path in {engine.path for built in builds for engine in built.engines})
