"""The deploy model in torch with our Triton attention, compiled and replayed as a CUDA graph."""

from typing import Any

from imlvit_deploy.backends.base import Session
from imlvit_deploy.backends.gpu import GpuBackend, GpuSession
from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import Graph
from imlvit_deploy.cuda.driver import Cuda
from imlvit_deploy.errors import BackendError
from imlvit_deploy.system.environment import require

WARM_UP_RUNS = 3


def kernel_model(bundle: Bundle) -> Any:
    """The bundle's deploy model, in its precision, with the Triton kernel behind the attention seam."""
    from imlvit_deploy.bundle.manifest import REFERENCE
    from imlvit_deploy.model.deploy.kernel import attend
    from imlvit_deploy.model.deploy.layers import DTYPES, set_precision
    from imlvit_deploy.model.deploy.model import DeployModel
    from imlvit_deploy.model.reference.checkpoint import load_checkpoint

    model = DeployModel(load_checkpoint(bundle.path / REFERENCE).model)
    set_precision(model, DTYPES[bundle.manifest.precision])
    model.attend = attend
    return model


class Torch(GpuBackend):
    forms = ("hybrid",)  # It reads no ONNX file; the standard graph gives it the shapes.

    def __init__(self, name: str, cuda: Cuda) -> None:
        require("torch", "The torch back end")
        cuda.require_primary_context(name)
        import torch
        import triton

        if not torch.cuda.is_available():
            raise BackendError(
                f"torch {torch.__version__} can't use this GPU. Install a CUDA build that suits the driver."
            )
        super().__init__(name, f"{torch.__version__}, Triton {triton.__version__}", cuda)
        self.torch = torch
        self.gpu = torch.device("cuda", cuda.index)
        self.model: Any = None

    def load(self, bundle: Bundle, graph: Graph) -> Session:
        return TorchSession(self, bundle, graph)

    def close(self) -> None:
        self.model = None
        super().close()


class TorchSession(GpuSession):
    backend: Torch

    def prepare(self, bundle: Bundle) -> None:
        backend, torch = self.backend, self.backend.torch
        self.resources.callback(self.drop, "replay", "result", "canvas")
        self.stream = torch.cuda.ExternalStream(backend.stream, backend.gpu)
        with (
            backend.lock,  # Another graph's work must not be captured with this one's.
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            torch.cuda.device(backend.gpu),
            torch.cuda.stream(self.stream),
            torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False),
        ):
            if backend.model is None:
                model = kernel_model(bundle).to(backend.gpu)
                backend.model = torch.compile(model, dynamic=False)
            self.canvas = torch.zeros(self.graph.batch, *self.graph.size, 3, dtype=torch.uint8, device=backend.gpu)
            for _ in range(WARM_UP_RUNS):
                backend.model(self.canvas)
            self.replay = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.replay, stream=self.stream, capture_error_mode="thread_local"):
                self.result = backend.model(self.canvas).contiguous()
        self.input, self.output = self.canvas.data_ptr(), self.result.data_ptr()

    def launch(self) -> None:
        with self.backend.torch.cuda.stream(self.stream):
            self.replay.replay()
