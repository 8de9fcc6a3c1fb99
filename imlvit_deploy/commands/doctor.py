"""What is installed and usable, why not, and how to mend it."""

from collections.abc import Iterator
from typing import NamedTuple

from imlvit_deploy.backends import CHOICES
from imlvit_deploy.errors import BackendError
from imlvit_deploy.system.environment import EXTRAS, missing, versions

RIVALS = (("onnxruntime", "onnxruntime-gpu"), ("opencv-python", "opencv-python-headless"))


class Finding(NamedTuple):
    subject: str
    usable: bool
    detail: str


def backends() -> Iterator[Finding]:
    for choice in CHOICES:
        try:
            backend = choice.open()
        except BackendError as error:
            yield Finding(choice.name, False, str(error))
        else:
            backend.close()
            yield Finding(choice.name, True, f"{backend.version} on {backend.hardware}")


def extras() -> Iterator[Finding]:
    for extra in EXTRAS:
        absent = missing(extra)
        yield Finding(extra, not absent, f'{absent[0]} is missing: pip install ".[{extra}]"' if absent else "installed")


def conflicts() -> Iterator[str]:
    installed = versions()
    for other, wanted in RIVALS:
        if other in installed and wanted in installed:
            yield f"{other} and {wanted} share files: pip uninstall -y {other} {wanted} && pip install {wanted}"
