"""Keeping torch from computing fp32 convolutions and products in TF32 on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def true_fp32() -> Iterator[None]:
    """Not `cudnn.flags`, which raises once the host program has used these newer settings."""
    backends: Any = torch.backends
    settings = (backends.cudnn.conv, backends.cuda.matmul)
    changed = [setting for setting in settings if setting.fp32_precision == "tf32"]
    for setting in changed:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting in changed:
            setting.fp32_precision = "tf32"
