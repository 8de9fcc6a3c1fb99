"""Running a TensorRT engine as a CUDA graph."""

from pathlib import Path

from imlvit_deploy.backends.base import Session
from imlvit_deploy.backends.gpu import GpuBackend, GpuSession
from imlvit_deploy.backends.tensorrt_build import Builder
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import INPUT, OUTPUT, Graph
from imlvit_deploy.cuda.driver import Cuda


class TensorRt(GpuBackend):
    forms = ("hybrid", "folded", "masked")

    def __init__(self, name: str, cuda: Cuda) -> None:
        self.builder = Builder(name, cuda.architecture, cuda.name)
        super().__init__(name, self.builder.trt.__version__, cuda)

    def load(self, bundle: Bundle, graph: Graph) -> Session:
        return TensorRtSession(self, bundle, graph)

    def engine(self, bundle: Bundle, graph: Graph) -> tuple[Path, str] | None:
        found = self.builder.find(bundle, graph)
        return (found[0], found[1].sha256) if found else None


class TensorRtSession(GpuSession):
    backend: TensorRt

    def prepare(self, bundle: Bundle) -> None:
        builder, stream = self.backend.builder, self.backend.stream
        path, _ = builder.engine(bundle, self.graph)
        self.resources.callback(self.drop, "context", "engine", "runtime")
        self.runtime = builder.trt.Runtime(builder.logger)
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        self._check(self.engine is not None, f"load {path}")
        self.context = self.engine.create_execution_context()
        self._check(self.context is not None, "create an execution context")
        self.input, self.output = self.allocate_ends()
        for name, address in ((INPUT, self.input), (OUTPUT, self.output)):
            self._check(self.context.set_tensor_address(name, address), f"bind {name}")
        self.replay = None
        with self.backend.lock:  # Another graph's work must not be captured with this one's.
            self._execute()  # The first run finishes TensorRT's own setup, which can't be captured.
            self.cuda.call("cuStreamSynchronize", stream)
            if not builder.rtx or self.context.is_stream_capturable(stream):
                self.replay = self.cuda.capture(self.resources, stream, self._execute)

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            # Not a BackendError yet: `Cuda.current` adds whether the GPU has survived, once any capture has ended.
            raise RuntimeError(f"TensorRT can't {action}: {self.backend.builder.logger.last_error}")

    def _execute(self) -> None:
        self._check(self.context.execute_async_v3(self.backend.stream), "run the engine")

    def launch(self) -> None:
        if self.replay is None:
            self._execute()
        else:
            self.cuda.call("cuGraphLaunch", self.replay, self.backend.stream)
