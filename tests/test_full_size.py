"""The released configuration, from a training checkpoint to engines and masks, as a user would do it."""

import re
from argparse import Namespace

import numpy as np
import pytest
import torch

from tests.support import assert_close, oracle_images, oracle_state, python, save


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    others = {"optimizer": {}, "epoch": 1, "scaler": {}, "args": Namespace(lr=1e-4)}  # As the authors' script saves.
    torch.save({"model": oracle_state("base"), **others}, folder / "base.pth")
    done = python("-m", "imlvit_deploy", "export", "--checkpoint", "base.pth", cwd=folder, timeout=3000)
    assert done.returncode == 0, done.stderr
    assert "imlvit-deploy predict photo.jpg --bundle engines/base-fp16" in done.stdout
    return folder


def test_predict_matches_the_authors_code(home):
    cases = list(oracle_images("base"))
    for index, (image, _) in enumerate(cases):
        save(home / f"photos/{index}.png", image)
    arguments = ("predict", "photos", "--output", "out", "--probabilities", "--device", "cpu")
    done = python("-m", "imlvit_deploy", *arguments, cwd=home)
    assert done.returncode == 0, done.stderr
    for index, (_, expected) in enumerate(cases):
        assert_close(np.load(home / f"out/{index}.png.probability.npy")[::5, ::5], expected)


def test_every_engine_fuses_all_attention_without_a_gpu_or_torch(home):
    pytest.importorskip("tensorrt_rtx")
    code = "import sys; sys.modules['torch'] = sys.modules['onnx'] = None; from imlvit_deploy.cli import main; main()"
    done = python("-c", code, "build", "--target", "sm89", cwd=home)
    assert done.returncode == 0, done.stderr
    built = re.findall(r"(\d+x\d+), batch 1.* (\d+) of 12 attention layers fused, (\d+) MB", done.stdout)
    assert [(size, fused) for size, fused, _ in built] == [("1024x1024", "12"), ("896x672", "12"), ("384x384", "12")]
    assert all(int(megabytes) <= 180 for *_, megabytes in built)
    assert len(list(home.glob("engines/base-fp16/engines/*.engine"))) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "torch", "onnxruntime-cuda"])
def test_each_gpu_back_end_passes_at_full_size(home, backend):
    from tests.backends.test_gpu import skip_unless_usable

    skip_unless_usable(backend)
    done = python("-m", "imlvit_deploy", "verify", "--backend", backend, cwd=home, timeout=3000)
    assert done.returncode == 0, done.stdout + done.stderr
