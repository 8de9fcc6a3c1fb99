"""One module for each runtime, behind the protocol in `base`. Each is imported only when it is tried."""

from dataclasses import dataclass
from pkgutil import resolve_name

from imlvit_deploy.backends.base import Backend, Options, as_backend_error
from imlvit_deploy.errors import BackendError, InputError


@dataclass(frozen=True)
class Choice:
    name: str
    backend: str
    """Its module and class."""
    on_gpu: bool
    automatic: bool = True

    def backend_class(self) -> type[Backend]:
        return resolve_name(f"{__name__}.{self.backend}")

    def unavailable(self, options: Options | None = None) -> BackendError | None:
        """Why it can't be used on this machine, with the remedy. This opens nothing."""
        try:
            with as_backend_error(f"Loading {self.name}"):
                self.backend_class().check_available(self.name, options or Options())
        except BackendError as error:
            return error
        return None

    def open(self, options: Options | None = None) -> Backend:
        if error := self.unavailable(options):
            raise error
        with as_backend_error(f"Starting {self.name}"):
            return self.backend_class()(self.name, options or Options())


# In the order that "auto" tries them.
CHOICES = (
    Choice("tensorrt", "tensorrt:TensorRt", on_gpu=True),
    Choice("tensorrt-rtx", "tensorrt:TensorRt", on_gpu=True),
    Choice("torch", "torch:Torch", on_gpu=True),
    Choice("onnxruntime-cuda", "onnxruntime:OnnxRuntimeCuda", on_gpu=True),
    Choice("openvino", "openvino:OpenVino", on_gpu=False),
    Choice("onnxruntime-cpu", "onnxruntime:OnnxRuntimeCpu", on_gpu=False),
    Choice("emulated", "emulated:Emulated", on_gpu=False, automatic=False),
)


def named(name: str) -> Choice:
    return next(choice for choice in CHOICES if choice.name == name)


def select(backend: str, device: str | int) -> tuple[list[Choice], int | None]:
    """The back ends that a request allows, best first, and the GPU's index if it names one."""
    kind, colon, index = (f"cuda:{device}" if str(device).isdecimal() else str(device)).partition(":")
    if kind not in ("auto", "cpu", "cuda") or (colon and not (kind == "cuda" and index.isdecimal())):
        raise InputError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or a GPU's index, not {device!r}.")
    if backend == "auto":
        asked = [choice for choice in CHOICES if choice.automatic]
    else:
        asked = [choice for choice in CHOICES if backend in (choice.name, choice.name.partition("-")[0])]
    if not asked:
        raise InputError(f"backend must be auto, onnxruntime, {', '.join(c.name for c in CHOICES)}, not {backend!r}.")
    allowed = [choice for choice in asked if kind == "auto" or choice.on_gpu == (kind == "cuda")]
    if not allowed:
        raise InputError(f"backend={backend!r} does not run on device {device!r}.")
    return allowed, int(index) if index else None
