"""Making the probes: pictures that give a detector something to find, and the reference's answers to them."""

import io
import logging

import numpy as np
import torch
from PIL import Image, ImageFilter

from imlvit_deploy.bundle.probes import Probe
from imlvit_deploy.errors import InputError
from imlvit_deploy.images.synthetic import synthetic_photo
from imlvit_deploy.model.config import Size
from imlvit_deploy.model.reference.model import ImlVit

log = logging.getLogger(__name__)


def probe_picture(height: int, width: int, seed: int) -> np.ndarray:
    """A photo with a camera's fine pattern, and in a third of its 4x4 cells one of the edits that forgers make."""
    random = np.random.RandomState(seed)
    mosaic = np.tile(random.randint(-4, 5, (2, 2, 3)), (height // 2 + 1, width // 2 + 1, 1))[:height, :width]
    photo = (synthetic_photo(height, width, 2 * seed) + mosaic).clip(0, 255).astype(np.uint8)
    compressed = io.BytesIO()
    Image.fromarray(photo).save(compressed, "JPEG", quality=50)
    edits = [
        synthetic_photo(height, width, 2 * seed + 1),  # Spliced from another.
        np.roll(photo, (height // 3 + 1, width // 3), (0, 1)),  # Copied from elsewhere in it.
        np.asarray(Image.fromarray(photo).filter(ImageFilter.GaussianBlur(2))),
        np.asarray(Image.open(compressed)),
        (photo + random.normal(0, 25, photo.shape)).clip(0, 255),
    ]
    picture = photo.copy()
    for edit, cell in zip(edits, random.permutation(16), strict=False):
        row, column = divmod(cell, 4)
        region = np.s_[row * height // 4 : (row + 1) * height // 4, column * width // 4 : (column + 1) * width // 4]
        picture[region] = edit[region]
    return picture


def make_probes(model: ImlVit, sizes: list[Size]) -> list[Probe]:
    """One that fits every graph, one for all but the smallest, and one for the whole canvas."""
    pictures = dict.fromkeys(
        Size(*map(min, zip(*group, strict=True))) for group in (sizes, sizes[1:], sizes[-1:]) if group
    )
    probes = []
    for seed, size in enumerate(pictures):
        log.info("Running the reference on the %s probe", size)
        probes.append(answer(model, probe_picture(*size, seed)))
    return probes


def answer(model: ImlVit, image: np.ndarray) -> Probe:
    """The reference's probabilities and logits over the whole canvas, with this image in its top left."""
    side = model.config.canvas
    canvas = np.pad(image, ((0, side - image.shape[0]), (0, side - image.shape[1]), (0, 0)))
    logits: list[torch.Tensor] = []
    with model.predict_head.register_forward_hook(lambda _module, _inputs, output: logits.append(output)):
        probability = model.predict(canvas)
    if not logits[0].isfinite().all():
        raise InputError("This checkpoint gives NaN even in fp32: its weights or running statistics are broken.")
    return Probe(image, probability, logits[0][0, 0].numpy())
