"""What a graph of each candidate size saves on a CPU, and what the bundle's own cost in memory."""

import statistics
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import record, standin_bundle
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.commands.bench.runners import RuntimeRunner
from imlvit_deploy.commands.bench.worker import Worker, peak_memory
from imlvit_deploy.model.config import Size
from imlvit_deploy.runtime.opening import open_backend

CANDIDATES = [
    Size(*sides) for sides in ((384, 384), (448, 448), (672, 672), (672, 896), (896, 896), (768, 1024), (1024, 1024))
]
ROUNDS = 5


def memory(bundle: Bundle, backend: str) -> dict[str, int]:
    """The process's peak after each further graph has been loaded and used."""
    images = [np.zeros((*size, 3), np.uint8) for size in bundle.sizes]
    with closing(open_backend(bundle, backend)) as gate:
        gate.prove()
    with closing(Worker(backend)) as worker:
        worker.start(partial(RuntimeRunner, bundle.path, backend), images[:1])
        peaks = {}
        for size, image in zip(bundle.sizes, images, strict=True):
            for _ in range(2):
                worker.call("latency", [image])
            peaks[str(size)] = worker.run(peak_memory)
    return peaks


def seconds(bundle: Bundle) -> dict[str, float]:
    """Adds the candidates' graphs to the bundle's folder. Torch is imported here, so `memory` does not count it."""
    from imlvit_deploy.export.graphs import instantiate
    from imlvit_deploy.export.trace import trace
    from imlvit_deploy.export.weights import WeightStore
    from imlvit_deploy.model.deploy.model import DeployModel
    from imlvit_deploy.runtime.reference import load_reference

    reference = load_reference(bundle)
    deploy = DeployModel(reference)
    with closing(open_backend(bundle, device="cpu")) as gate:
        weights, sessions = WeightStore(bundle.path, reference, deploy, {}), {}
        for size in CANDIDATES:
            graph = Graph(*size, 1, "fp32", gate.backend.forms[0], f"candidate-{size}.onnx")
            (bundle.path / graph.file).write_bytes(instantiate(trace(deploy, size), graph, weights).SerializeToString())
            sessions[str(size)] = gate.backend.load(bundle, graph)
            sessions[str(size)].rest = lambda: None  # They take turns here, but each is timed as if it ran alone.
        times = [[session.time_compute() for session in sessions.values()] for _ in range(1 + ROUNDS)]
    return dict(zip(sessions, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Bundle(standin_bundle(Path(scratch, "bundle")))
        figures = {"disk_bytes": sum((bundle.path / name).stat().st_size for name in bundle.manifest.files)}
        figures |= {"peak_bytes": {name: memory(bundle, name) for name in ("openvino", "onnxruntime-cpu")}}
        figures |= {"seconds": seconds(bundle)}
    print(figures)
    record("graphs", figures)


if __name__ == "__main__":
    main()
