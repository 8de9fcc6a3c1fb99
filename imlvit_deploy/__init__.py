"""Run IML-ViT from a verified bundle. See `Runtime`."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from imlvit_deploy.errors import BackendError, BundleError, ImlVitError, InputError, ParityError

if TYPE_CHECKING:
    from imlvit_deploy.runtime.runtime import Result, Runtime

__all__ = ["BackendError", "BundleError", "ImlVitError", "InputError", "ParityError", "Result", "Runtime"]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # On demand, so that the command line starts without NumPy.
    if name in ("Result", "Runtime"):
        return getattr(import_module("imlvit_deploy.runtime.runtime"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
