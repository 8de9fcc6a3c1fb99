"""What is installed, and the machine it runs on."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

import platformdirs

from imlvit_deploy.errors import BackendError

EXTRAS = {
    "export": ("torch", "onnx", "onnx_ir", "onnxscript", "safetensors", "gdown"),
    "torch": ("torch", "triton", "safetensors"),
    "tensorrt": ("tensorrt",),
    "tensorrt-rtx": ("tensorrt_rtx",),
    "openvino": ("openvino",),
    "heic": ("pillow_heif",),
    "pycuda": ("pycuda",),
    "ray": ("ray", "pyarrow"),
}
DISTRIBUTIONS = (
    *("imlvit-deploy", "numpy", "pillow", "opencv-python-headless", "opencv-python", "torch", "triton", "onnx"),
    *("onnxscript", "onnxruntime", "onnxruntime-gpu", "openvino", "tensorrt", "tensorrt-rtx", "cuda-bindings"),
)


class MissingExtraError(BackendError):
    pass


def missing(extra: str) -> list[str]:
    return [module for module in EXTRAS[extra] if util.find_spec(module) is None]


def require(extra: str, purpose: str, only: tuple[str, ...] | None = None) -> None:
    if absent := [module for module in missing(extra) if only is None or module in only]:
        raise MissingExtraError(
            f"{purpose} needs the '{extra}' extra ({absent[0]} is missing): pip install \".[{extra}]\""
        )


def require_reference(purpose: str) -> None:
    require("export", purpose, only=("torch", "safetensors"))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def cache_folder() -> Path:
    return platformdirs.user_cache_path("imlvit-deploy", appauthor=False)


@contextmanager
def temporary_environment(**values: str) -> Iterator[None]:
    """Set environment variables for a library to read as it starts, then put the host program's back."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@cache
def opencv() -> Any:
    """OpenCV, on first use, and without the change that its import makes to the host program's library path."""
    with temporary_environment(LD_LIBRARY_PATH=os.environ.get("LD_LIBRARY_PATH", "")):
        return import_module("cv2")
