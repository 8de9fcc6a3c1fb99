"""The reference model of a bundle, fed exactly as the runtime feeds its graphs."""

from typing import Any

import numpy as np
import torch

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.bundle.manifest import REFERENCE
from imlvit_deploy.model.config import Large, Size
from imlvit_deploy.model.reference.checkpoint import load_checkpoint
from imlvit_deploy.model.reference.model import ImlVit
from imlvit_deploy.runtime.pipeline import Job, Result, run_jobs


def load_reference(bundle: Bundle) -> ImlVit:
    return load_checkpoint(bundle.path / REFERENCE).model


class Reference:
    """In true fp32, on `device` if torch can use it and otherwise on the CPU."""

    def __init__(self, bundle: Bundle, device: str = "cpu", large: Large = "shrink") -> None:
        self.bundle, self.large = bundle, large
        self.device = device if torch.cuda.is_available() else "cpu"
        self.model = load_reference(bundle).to(self.device)

    def predict(self, image: Any) -> Result:
        job = Job(image, self.bundle, self.large)
        run_jobs([job], self.bundle, 1, self._run)
        return job.result()

    def _run(self, size: Size, batch: int, images: list[np.ndarray]) -> list[np.ndarray]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return [self.model.predict(image) for image in images]
