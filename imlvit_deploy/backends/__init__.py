"""One module for each runtime, behind the two small classes in `base`. Each is imported only when it is tried."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from imlvit_deploy.errors import InputError

if TYPE_CHECKING:
    from imlvit_deploy.backends.base import Backend


@dataclass(frozen=True)
class Choice:
    name: str
    module: str
    factory: str
    on_gpu: bool

    def open(self, gpu: int | None = None, threads: int | None = None) -> "Backend":
        """Raises BackendError, with the cause and the remedy, where the back end can't run."""
        from imlvit_deploy.backends.base import as_backend_error

        with as_backend_error(f"Starting {self.name}"):
            if self.on_gpu:
                from imlvit_deploy.cuda.driver import Cuda

                cuda = Cuda(gpu)  # First, as a machine with no GPU should not wait for torch to load.
            factory = getattr(import_module(f"{__name__}.{self.module}"), self.factory)
            return factory(self.name, cuda if self.on_gpu else threads)


# In the order that "auto" tries them.
CHOICES = (
    Choice("tensorrt", "tensorrt", "TensorRt", on_gpu=True),
    Choice("tensorrt-rtx", "tensorrt", "TensorRt", on_gpu=True),
    Choice("torch", "torch", "Torch", on_gpu=True),
    Choice("onnxruntime-cuda", "onnxruntime", "OnnxRuntimeCuda", on_gpu=True),
    Choice("openvino", "openvino", "OpenVino", on_gpu=False),
    Choice("onnxruntime-cpu", "onnxruntime", "OnnxRuntimeCpu", on_gpu=False),
)


def select(backend: str, device: str | int) -> tuple[list[Choice], int | None]:
    """The back ends that a request allows, best first, and the GPU's index if it names one."""
    kind, colon, index = (f"cuda:{device}" if str(device).isdecimal() else str(device)).partition(":")
    if kind not in ("auto", "cpu", "cuda") or (colon and not (kind == "cuda" and index.isdecimal())):
        raise InputError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or a GPU's index, not {device!r}.")
    named = [choice for choice in CHOICES if backend in ("auto", choice.name, choice.name.partition("-")[0])]
    if not named:
        raise InputError(f"backend must be auto, onnxruntime, {', '.join(c.name for c in CHOICES)}, not {backend!r}.")
    allowed = [choice for choice in named if kind == "auto" or choice.on_gpu == (kind == "cuda")]
    if not allowed:
        raise InputError(f"backend={backend!r} does not run on device {device!r}.")
    return allowed, int(index) if index else None
