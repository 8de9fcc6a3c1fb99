"""Building plain engine files with `tensorrt` 10 or 11, or with `tensorrt-rtx`, which needs no GPU."""

import logging
import platform
import re
import threading
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from imlvit_deploy.bundle import store
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.errors import BackendError
from imlvit_deploy.system.environment import require
from imlvit_deploy.system.files import digest, sha256, write_atomically, write_json

RTX = "tensorrt-rtx"
log = logging.getLogger(__name__)
_building = threading.Lock()


@dataclass(frozen=True)
class EngineFacts:
    sha256: str
    fused_attention: int | None
    """These two come from the build's log, which goes elsewhere if the host program gave TensorRT a logger first."""
    activation_bytes: int | None


@cache
def library(name: str) -> tuple[Any, Any]:
    """The module, and its logger: TensorRT keeps the first one that it is given for the whole process."""
    require(name, "TensorRT")
    trt = import_module(name.replace("-", "_"))

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.last_error = ""
            self.transcript: list[str] | None = None

        def log(self, severity: Any, message: str) -> None:
            if self.transcript is not None:
                self.transcript.append(message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.last_error = message
            log.debug("%s", message)

    return trt, Logger()


def _monitor(trt: Any, title: str) -> Any:
    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            super().__init__()
            self.steps: dict[str, int] = {}

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps

        def step_complete(self, phase: str, step: int) -> bool:
            log.info("%s: %s %d/%d", title, phase, step + 1, self.steps[phase], extra={"transient": True})
            return True

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

    return Monitor()


class Builder:
    """Engines for one kind of GPU. A `tensorrt-rtx` engine suits an architecture; a `tensorrt` one, a GPU model."""

    def __init__(self, name: str, architecture: str, gpu: str = "") -> None:
        self.name, self.architecture = name, architecture
        self.trt, self.logger = library(name)
        self.rtx = name == RTX
        self.target = [name, self.trt.__version__, architecture, "" if self.rtx else gpu, platform.system()]

    def rtx_targets(self) -> list[str]:
        return [name.lower() for name in self.trt.ComputeCapability.__members__ if name.startswith("SM")]

    def stem(self, bundle: Bundle, graph: Graph) -> str:
        key = digest(bundle.graph_hash(graph), self.target)
        return f"{Path(graph.file).stem}-{self.name}-{self.architecture}-{key}"

    def find(self, bundle: Bundle, graph: Graph) -> tuple[Path, EngineFacts] | None:
        for path, record in store.records(bundle, self.stem(bundle, graph)):
            engine = path.with_suffix(".engine")
            if (
                engine.is_file()
                and record.keys() == EngineFacts.__annotations__.keys()
                and sha256(engine) == record["sha256"]
            ):
                return engine, EngineFacts(**record)
        return None

    def engine(self, bundle: Bundle, graph: Graph) -> tuple[Path, EngineFacts]:
        """The engine for this graph, GPU and TensorRT version, built now if there is no whole one."""
        stem = self.stem(bundle, graph)
        with store.exclusively(bundle, stem) as folder:
            if found := self.find(bundle, graph):
                return found
            path = folder / f"{stem}.engine"
            with _building:
                transcript: list[str] = []
                self.logger.transcript = transcript
                try:
                    plan = self._build(bundle.path / graph.file, graph, folder / f"timing-{digest(self.target)}.cache")
                finally:
                    self.logger.transcript = None
            write_atomically(path, memoryview(plan))
            text = "\n".join(transcript)
            activations = re.findall(r"Total Activation Memory: (\d+)", text)
            fused = len(re.findall(r"TacticName: \S*mha", text)) if "TacticName" in text else None
            facts = EngineFacts(sha256(path), fused, int(activations[-1]) if activations else None)
            write_json(path.with_suffix(".json"), asdict(facts))
            return path, facts

    def _build(self, onnx: Path, graph: Graph, timing_file: Path) -> Any:
        trt = self.trt
        title = f"Building the {graph.size} {graph.form} engine for {self.architecture}"
        log.info("%s", title)
        builder = trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse_from_file(str(onnx)):
            errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise BackendError(f"{self.name} can't parse {onnx}: {errors or self.logger.last_error}")
        network.name = onnx.name
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.progress_monitor = monitor = _monitor(trt, title)
        timings = None
        if self.rtx:  # It times no kernels, so it has no timing cache.
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # What capturing a CUDA graph needs.
            if self.architecture in self.rtx_targets():  # Any other GPU gets the portable default.
                config.num_compute_capabilities = 1
                config.set_compute_capability(getattr(trt.ComputeCapability, self.architecture.upper()), 0)
        else:
            for saved in (timing_file.read_bytes() if timing_file.exists() else b"", b""):
                timings = config.create_timing_cache(saved)
                if timings is not None and config.set_timing_cache(timings, False):
                    break
        plan = builder.build_serialized_network(network, config)
        del monitor
        if plan is None:
            raise BackendError(f"{self.name} can't build {onnx}: {self.logger.last_error}")
        if timings is not None:
            write_atomically(timing_file, memoryview(timings.serialize()))
        return plan
