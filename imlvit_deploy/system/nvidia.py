"""Asking NVIDIA's driver what there is. This needs no extra, so that it can tell which extra to install."""

import ctypes
import sys
from typing import NamedTuple

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
SUCCESS = 0
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # From CUdevice_attribute in cuda.h.
CUDA_12, CUDA_13 = 12000, 13000


class Gpu(NamedTuple):
    name: str
    architecture: str
    """Such as "sm89"."""


class Driver(NamedTuple):
    version: int
    """The newest CUDA that it runs: 12080 is 12.8."""
    gpus: tuple[Gpu, ...]
    """Those that this process may use, which can be none."""

    @property
    def cuda(self) -> str:
        return f"CUDA {self.version // 1000}.{self.version % 1000 // 10}"


def driver_version() -> int | None:
    """None with no driver. This does not start CUDA, so the process can still fork."""
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value if library.cuDriverGetVersion(ctypes.byref(version)) == SUCCESS else None


def nvidia_driver() -> Driver | None:
    """None with no driver. This starts CUDA, but makes no context and takes no GPU memory."""
    version = driver_version()
    if version is None:
        return None
    library, count = ctypes.CDLL(LIBRARY), ctypes.c_int()
    if library.cuInit(0) != SUCCESS or library.cuDeviceGetCount(ctypes.byref(count)) != SUCCESS:
        return Driver(version, ())
    gpus = (_read_gpu(library, index) for index in range(count.value))
    return Driver(version, tuple(gpu for gpu in gpus if gpu))


def _read_gpu(library: ctypes.CDLL, index: int) -> Gpu | None:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    statuses = {
        library.cuDeviceGet(ctypes.byref(device), index),
        library.cuDeviceGetName(name, len(name), device),
        library.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, device),
        library.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, device),
    }
    return Gpu(name.value.decode(), f"sm{major.value}{minor.value}") if statuses == {SUCCESS} else None
