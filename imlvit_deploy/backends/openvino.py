"""OpenVINO on a CPU."""

import sys
import threading
from typing import Any

import numpy as np

from imlvit_deploy.backends.base import CpuBackend, CpuSession, Session
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.model.config import Precision
from imlvit_deploy.system.environment import require

CONVERTER = "openvino.tools.ovc"
SHARED_FROM_BYTES = 2**16
_importing = threading.Lock()


def import_openvino() -> Any:
    """OpenVINO without its model converter, whose import reports to Intel. The runtime itself has no telemetry."""
    require("openvino", "OpenVINO")
    with _importing:
        if "openvino" not in sys.modules:
            sys.modules[CONVERTER] = None  # type: ignore[assignment]
            try:
                import openvino
            finally:
                del sys.modules[CONVERTER]
            # A host program that wants the converter still finds it where OpenVINO puts it.
            vars(openvino).setdefault("__getattr__", _converter)
    return sys.modules["openvino"]


def _converter(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return __import__(CONVERTER, fromlist=[name]).convert_model


class OpenVino(CpuBackend):
    forms = ("tiled",)

    def __init__(self, name: str, threads: int | None) -> None:
        super().__init__(name, threads)
        self.ov = import_openvino()
        self.version = self.ov.__version__
        self.core = self.ov.Core()
        self.weights: dict[str, Any] = {}

    def precision(self, bundle: Bundle) -> Precision:
        capable = "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return "bf16" if bundle.manifest.precision == "bf16" and capable else "fp32"

    def load(self, bundle: Bundle, graph: Graph) -> Session:
        model = self.core.read_model(bundle.path / graph.file)
        self._share_weights(model)
        options: dict[str, Any] = {
            "INFERENCE_PRECISION_HINT": "bf16" if self.precision(bundle) == "bf16" else "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "ENABLE_CPU_PINNING": False,  # The host program's threads, and other runtimes, share these cores.
        }
        if self.threads:
            options["INFERENCE_NUM_THREADS"] = self.threads
        compiled = self.core.compile_model(model, "CPU", options)
        request = compiled.create_infer_request()

        def infer(canvas: np.ndarray) -> np.ndarray:
            output = np.empty(canvas.shape[:3], np.float32)
            request.set_output_tensor(self.ov.Tensor(output, shared_memory=True))
            request.infer([canvas], share_inputs=True, share_outputs=True)
            return output

        return CpuSession(self, graph, infer, compiled.release_memory)

    def _share_weights(self, model: Any) -> None:
        """Point every graph at the first one's mapping of the weight files."""
        for node in model.get_ops():
            if node.get_type_name() == "Constant" and node.get_byte_size() >= SHARED_FROM_BYTES:
                first = self.weights.setdefault(node.get_friendly_name(), node)
                if first is not node:
                    node.output(0).replace(self.ov.op.Constant(first.get_tensor_view(), shared_memory=True).output(0))

    def close(self) -> None:
        self.weights.clear()
