"""What `--checkpoint` can name: a file, the authors' published weights, or seeded stand-in weights."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import ModelConfig
from imlvit_deploy.model.reference.checkpoint import Checkpoint, load_checkpoint, model_from
from imlvit_deploy.model.reference.model import ImlVit
from imlvit_deploy.system.environment import cache_folder
from imlvit_deploy.system.files import sha256

DEFAULT_FILE = Path("checkpoints/iml-vit_checkpoint.pth")
OFFICIAL_FILE = "iml-vit_checkpoint_trufor_20231104.pth"
OFFICIAL_URL = "https://drive.google.com/uc?id=1jlXw97GkyBbY4u5-e_liuhahKSQWCAFu"
OFFICIAL_SHA256 = "9fa9ae88cafeb6eab28c2afd5bef74679416cf0a790b2370fa6a6fb4c122c58c"
log = logging.getLogger(__name__)


def resolve(source: str | None) -> Checkpoint:
    if source is None:
        # A link whose target has gone is a mistake to report, not a reason to use stand-in weights.
        source = str(DEFAULT_FILE) if DEFAULT_FILE.exists() or DEFAULT_FILE.is_symlink() else "standin"
    if source == "standin":
        return Checkpoint(standin(ModelConfig()), "standin", standin=True)
    path = official() if source == "official" else Path(source)
    log.info("Reading %s", path)
    return load_checkpoint(path)


def standin(config: ModelConfig, seed: int = 0) -> ImlVit:
    """Weights that keep activations at a realistic scale and put probabilities on both sides of the threshold."""
    with torch.device("meta"):
        layout = ImlVit(config).state_dict()
    random = np.random.default_rng(seed)
    state = {}
    for key, slot in layout.items():
        values = torch.as_tensor(random.standard_normal(tuple(slot.shape), np.float32))
        if slot.ndim <= 1:
            state[key] = 0.1 * values + key.endswith((".weight", "running_var"))
        elif "pos" in key:
            state[key] = 0.1 * values
        else:
            state[key] = values * (4 if "linear_predict" in key else 1) / slot[0].numel() ** 0.5
    return model_from(state)


def official() -> Path:
    path = cache_folder() / "checkpoints" / OFFICIAL_FILE
    if path.is_file() and sha256(path) == OFFICIAL_SHA256:
        return path
    import gdown

    log.info("Downloading %s (367 MB) from the authors' Google Drive", OFFICIAL_FILE)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            download = Path(scratch, OFFICIAL_FILE)
            gdown.download(OFFICIAL_URL, str(download), use_cookies=False)
            if (found := sha256(download)) != OFFICIAL_SHA256:
                raise ValueError(f"what arrived has the SHA-256 {found}")
            download.replace(path)
    except Exception as error:  # gdown raises its own errors and those of the libraries under it.
        raise InputError(
            f"Can't download the official checkpoint ({' '.join(str(error).split())[:200]}). Fetch {OFFICIAL_URL} "
            f"in a browser and pass it to --checkpoint, or save it as {path}. Its SHA-256 is {OFFICIAL_SHA256}."
        ) from None
    return path
