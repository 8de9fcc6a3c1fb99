"""The pip command that adds an extra. It names the extra's own packages, so that it works outside a clone."""

from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement

from imlvit_deploy.system import nvidia

PROJECT = "imlvit-deploy"
# No extra holds it: together with the `cuda` extra, that would install both ONNX Runtimes.
ONNXRUNTIME = "onnxruntime>=1.20"
EXTRA_FOR = {"cuda-bindings": "tensorrt-system"}


def installed_version(distribution: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def pip_command(extra: str, only_absent: bool = False) -> str:
    """With `only_absent`, the command leaves alone what is installed, such as the user's own build of torch."""
    if extra == "onnxruntime":
        return f'pip install "{ONNXRUNTIME}"'
    extra = EXTRA_FOR.get(extra, extra)
    project = next(iter(metadata.distributions(name=PROJECT)), None)
    offered = project.metadata.get_all("Provides-Extra", []) if project else []
    if project is None or extra not in offered:  # Run from a clone that is not installed, or is newer than its install.
        return f'pip install -e ".[{extra}]"'
    if (nvidia.driver_version() or nvidia.CUDA_13) < nvidia.CUDA_13 and f"{extra}-cu12" in offered:
        extra += "-cu12"

    wanted = _requirements(project, extra)
    if only_absent:
        wanted = [requirement for requirement in wanted if not installed_version(requirement.name)] or wanted
    if not wanted:
        return "it is not made for this platform"
    command = "pip install " + " ".join(f'"{requirement}"' for requirement in wanted)
    if installed_version("onnxruntime") and any(requirement.name == "onnxruntime-gpu" for requirement in wanted):
        # The two share files, and pip would let one overwrite the other.
        return f"pip uninstall -y onnxruntime onnxruntime-gpu && {command}"
    return command


def _requirements(project: metadata.Distribution, extra: str) -> list[Requirement]:
    """What the extra adds to the base install on this platform, each package once."""
    found: dict[str, Requirement] = {}
    for requirement in map(Requirement, project.requires or []):
        marker, requirement.marker = requirement.marker, None
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            found.setdefault(requirement.name, requirement).specifier &= requirement.specifier
    return list(found.values())
