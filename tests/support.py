"""What several test files share."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import torch
from PIL import Image

from imlvit_deploy.bundle.folder import read_manifest
from imlvit_deploy.cuda.driver import Cuda
from imlvit_deploy.errors import BackendError
from imlvit_deploy.model.config import ModelConfig
from imlvit_deploy.model.reference.checkpoint import Checkpoint, model_from
from imlvit_deploy.model.reference.sources import standin
from imlvit_deploy.system.files import sha256
from tests.oracle import seeded

ROOT = Path(__file__).parent.parent
ORACLE = ROOT / "tests/oracle"
CASES = json.loads((ORACLE / "cases.json").read_text())
LAYOUTS = json.loads((ORACLE / "layouts.json").read_text())
EXPECTED = dict(np.load(ORACLE / "expected.npz"))
MICRO = ModelConfig(canvas=128, width=48, channels=16)
"""One graph, and quick to export."""


def oracle_state(case):
    seed = CASES[case]["seed"]
    return {key: torch.from_numpy(seeded.tensor(key, tuple(shape), seed)) for key, shape in LAYOUTS[case].items()}


@cache
def oracle_model(case):
    return model_from(oracle_state(case))


def oracle_images(case):
    for height, width in CASES[case]["images"]:
        yield seeded.image(height, width, CASES[case]["seed"]), EXPECTED[f"{case}/{height}x{width}"]


def micro_checkpoint(seed=0, **fields):
    return Checkpoint(standin(MICRO, seed), "micro", **fields)


def picture(height, width, seed=0):
    return seeded.image(height, width, seed)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def orientation_tag(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def assert_close(actual, expected, limit=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, strict=True)


def python(*arguments, **options):
    options = {"cwd": ROOT, "timeout": 600} | options
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def results(output):
    lines = [json.loads(line) for line in (output / "results.jsonl").read_text().splitlines()]
    by_name = {line["name"]: line for line in lines}
    assert len(by_name) == len(lines)
    return by_name


@cache
def has_gpu():
    try:
        Cuda()
    except BackendError:
        return False
    return True


def reseal(bundle):
    """Make the manifest agree with files that a test has changed, as if export had written them wrong."""
    manifest = read_manifest(bundle)
    files = {name: sha256(bundle / name) for name in manifest.files}
    (bundle / "manifest.json").write_bytes(msgspec.structs.replace(manifest, files=files).to_bytes())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def gentle_checkpoint():
    """Seeded weights are harder on a low precision than trained ones: each block changes the residual stream more."""
    checkpoint = micro_checkpoint()
    for block in checkpoint.model.encoder_net.blocks:
        block.attn.proj.weight *= 0.3
        block.mlp.fc2.weight *= 0.3
    return checkpoint
