"""How much of an image is one flat colour, such as a black border, a blown-out sky or a blank page."""

import numpy as np

from imlvit_deploy.model.config import PATCH

SAMPLE_STEP = 5  # Pixels between the 4x4 samples of a patch, which reach both of its edges.
FLAT_LEVELS = 2


def flat_share(image: np.ndarray) -> float:
    """The share of a (height, width, 3) image's whole patches whose samples are all but equal."""
    down, across = image.shape[0] // PATCH, image.shape[1] // PATCH
    if not down * across:
        return 0.0
    # Green alone: it carries most of the brightness, and a patch that is flat only in green is merely computed exactly.
    patches = image[: down * PATCH, : across * PATCH, 1].reshape(down, PATCH, across, PATCH)
    samples = (
        patches[:, ::SAMPLE_STEP, :, ::SAMPLE_STEP].transpose(1, 3, 0, 2).reshape(-1, down * across)
    )  # (16, patches)
    return float(np.mean(np.ptp(samples, axis=0) <= FLAT_LEVELS))
