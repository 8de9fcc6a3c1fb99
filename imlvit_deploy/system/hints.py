"""The command that adds an extra. It names the extra's own packages, so that it works outside a clone."""

import shlex
import site
import sys
from contextlib import suppress
from importlib import metadata
from importlib.machinery import PathFinder

from packaging.requirements import Requirement

from imlvit_deploy.system import nvidia

PROJECT = "imlvit-deploy"
# No extra holds it: together with the `cuda` extra, that would install both ONNX Runtimes.
ONNXRUNTIME = "onnxruntime>=1.20"
NO_WHEEL = "pip has no build of it for this platform"
EXTRA_FOR = {"cuda-bindings": "tensorrt-system"}
ON_LINUX_X86 = {"sys_platform": "linux", "platform_machine": "x86_64", "platform_release": ""}  # Where all exists.


def installed_version(distribution: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def install_command(extra: str, only_absent: bool = False) -> str:
    """With `only_absent`, the command leaves alone what is installed, such as the user's own build of torch."""
    if extra == "onnxruntime":
        return f'pip install "{ONNXRUNTIME}"'
    if extra == "tensorrt" and venv_hides_tensorrt():
        reveal = shlex.join([sys.executable, "-m", "venv", "--system-site-packages", sys.prefix])
        return f"{reveal} && {install_command('cuda-bindings')}"

    name = EXTRA_FOR.get(extra, extra)
    project = next(iter(metadata.distributions(name=PROJECT)), None)
    offered = project.metadata.get_all("Provides-Extra", []) if project else []
    if project is None or name not in offered:  # Run from a clone that is not installed, or is newer than its install.
        return f'pip install -e ".[{name}]"'
    if driver_needs_cuda_12() and f"{name}-cu12" in offered:
        name += "-cu12"

    wanted = requirements(project, name)
    # Export does without Triton where there is none. The other extras need all that they list.
    if extra != "export" and wanted.keys() != requirements(project, name, ON_LINUX_X86).keys():
        return NO_WHEEL
    if only_absent:
        wanted = {package: wanted[package] for package in wanted if not installed_version(package)} or wanted
    install = "pip install " + " ".join(f'"{requirement}"' for requirement in wanted.values())

    rivals = cuda_13_builds(extra) if driver_needs_cuda_12() else []
    if "onnxruntime-gpu" in wanted and installed_version("onnxruntime"):
        rivals = ["onnxruntime", "onnxruntime-gpu"]
    # Rivals share files with what is wanted, and pip would let one overwrite the other.
    return f"pip uninstall -y {' '.join(rivals)} && {install}" if rivals else install


def requirements(
    project: metadata.Distribution, extra: str, platform: dict[str, str] | None = None
) -> dict[str, Requirement]:
    """What the extra adds to the base install, by package, on this platform or the one given."""
    found: dict[str, Requirement] = {}
    without, with_extra = ({**(platform or {}), "extra": name} for name in ("", extra))
    for requirement in map(Requirement, project.requires or []):
        marker, requirement.marker = requirement.marker, None
        if marker and marker.evaluate(with_extra) and not marker.evaluate(without):
            earlier = found.setdefault(requirement.name, requirement)
            if earlier is not requirement:
                earlier.specifier &= requirement.specifier
    return found


def driver_needs_cuda_12() -> bool:
    version = nvidia.driver_version()
    return version is not None and version < nvidia.CUDA_13


def cuda_13_builds(package: str) -> list[str]:
    """The installed parts of TensorRT's or TensorRT-RTX's build for CUDA 13."""
    if not installed_version(f"{package}-cu13"):
        return []
    parts = (package, f"{package}-cu13", f"{package}-cu13-bindings", f"{package}-cu13-libs")
    return [part for part in parts if installed_version(part)]


def venv_hides_tensorrt() -> bool:
    """NVIDIA's containers and Jetsons have TensorRT in the system's Python, which a plain venv does not see."""
    hidden = [folder for folder in site.getsitepackages([sys.base_prefix]) if folder not in sys.path]
    return PathFinder.find_spec("tensorrt", hidden) is not None and PathFinder.find_spec("tensorrt") is None
