"""ONNX Runtime, on a CPU or with CUDA."""

import io
import logging
import sys
import threading
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from imlvit_deploy.backends.base import CpuBackend, CpuSession, Session
from imlvit_deploy.backends.gpu import GpuBackend, GpuSession
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import INPUT, OUTPUT, Graph
from imlvit_deploy.cuda.driver import Cuda
from imlvit_deploy.errors import BackendError
from imlvit_deploy.system.environment import temporary_environment

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FATAL = 4
log = logging.getLogger(__name__)
_importing = threading.Lock()


def import_onnxruntime() -> Any:
    """ONNX Runtime with its telemetry off. The official builds have it on, and decide when they are imported."""
    with _importing:
        if "onnxruntime" not in sys.modules:
            with temporary_environment(ORT_DISABLE_TELEMETRY="1"):
                import onnxruntime

                onnxruntime.disable_telemetry_events()
    return sys.modules["onnxruntime"]


def session_options(threads: int | None = None) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.log_severity_level = FATAL  # It logs to stderr; its errors come as exceptions too.
    options.intra_op_num_threads = threads or 0
    # Its plans hold buffers for later reuse, which more than doubles the memory and gains no time on these graphs.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    return options


class OnnxRuntimeCpu(CpuBackend):
    forms = ("flash",)

    def __init__(self, name: str, threads: int | None) -> None:
        super().__init__(name, threads)
        self.ort = import_onnxruntime()
        self.version = self.ort.__version__

    def load(self, bundle: Bundle, graph: Graph) -> Session:
        options = session_options(self.threads)
        session = self.ort.InferenceSession(bundle.path / graph.file, options, [CPU], enable_fallback=False)
        return CpuSession(self, graph, lambda canvas: session.run(None, {INPUT: canvas})[0], lambda: None)


class OnnxRuntimeCuda(GpuBackend):
    forms = ("flash", "hybrid")

    def __init__(self, name: str, cuda: Cuda) -> None:
        cuda.require_primary_context(name)
        self.ort = import_onnxruntime()
        if CUDA not in self.ort.get_available_providers():
            raise BackendError("This ONNX Runtime has no CUDA. Uninstall onnxruntime and reinstall onnxruntime-gpu.")
        with redirect_stdout(io.StringIO()) as complaints:
            self.ort.preload_dlls()
        log.debug("Loading CUDA's libraries for ONNX Runtime: %s", complaints.getvalue() or "done")
        super().__init__(name, self.ort.__version__, cuda)
        try:
            with cuda.current():
                self.open(import_module("onnxruntime.datasets").get_example("sigmoid.onnx"))
        except BaseException:
            self.close()
            raise

    def open(self, path: str | Path) -> Any:
        settings = {"device_id": self.cuda.index, "user_compute_stream": str(self.stream), "use_tf32": 0}
        session = self.ort.InferenceSession(path, session_options(1), [(CUDA, settings)], enable_fallback=False)
        if CUDA not in session.get_providers():  # It falls back to the CPU with only a log line.
            raise BackendError('ONNX Runtime can\'t load CUDA 13 and cuDNN 9. Install them: pip install ".[cuda]"')
        return session

    def load(self, bundle: Bundle, graph: Graph) -> Session:
        return OnnxRuntimeCudaSession(self, bundle, graph)


class OnnxRuntimeCudaSession(GpuSession):
    backend: OnnxRuntimeCuda

    def prepare(self, bundle: Bundle) -> None:
        ort, gpu = self.backend.ort, self.cuda.index
        self.resources.callback(self.drop, "binding", "session")
        self.session = self.backend.open(bundle.path / self.graph.file)
        self.input, self.output = self.allocate_ends()
        shape = (self.graph.batch, *self.graph.size)
        self.binding = self.session.io_binding()
        self.binding.bind_input(INPUT, "cuda", gpu, np.uint8, (*shape, 3), self.input)
        self.binding.bind_output(OUTPUT, "cuda", gpu, np.float32, shape, self.output)
        self.options = ort.RunOptions()
        self.options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def launch(self) -> None:
        self.session.run_with_iobinding(self.binding, self.options)
