import hashlib
import os
from argparse import Namespace
from pathlib import Path

import gdown
import numpy as np
import pytest
import safetensors.torch
import torch

from imlvit_deploy import InputError
from imlvit_deploy.model.config import ModelConfig
from imlvit_deploy.model.reference import sources
from imlvit_deploy.model.reference.checkpoint import load_checkpoint
from tests.support import oracle_state

STATE = oracle_state("tiny-bn")
FC1 = "encoder_net.blocks.4.mlp.fc1.weight"


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def training(state, **args):
    optimizer = torch.optim.AdamW([torch.zeros(1)]).state_dict()
    return {"model": state, "optimizer": optimizer, "epoch": 3, "scaler": {"scale": 2.0}, "args": Namespace(**args)}


def stored(tmp_path, content, **options):
    torch.save(content, tmp_path / "model.pth", **options)
    return tmp_path / "model.pth"


def assert_loads(path):
    model = load_checkpoint(path).model
    assert model.config == ModelConfig(512, 96, 32, "BN")
    assert all(torch.equal(value, STATE[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {"model": STATE},
        training(STATE, output_dir=Path("out"), best=np.float64(0.7)),
        training(prefixed("base_model."), inner=Namespace(deeper=Namespace(a=1))),
        prefixed("module."),
        prefixed("_orig_mod."),
        prefixed("module._orig_mod.base_model."),
    ],
)
def test_every_layout_loads(tmp_path, content):
    assert_loads(stored(tmp_path, content))


def test_the_format_comes_from_the_content(tmp_path):
    assert_loads(stored(tmp_path, STATE, _use_new_zipfile_serialization=False))
    assert_loads(stored(tmp_path, STATE).rename(tmp_path / "pickle.safetensors"))
    safetensors.torch.save_file(STATE, tmp_path / "safetensors.pth")
    assert_loads(tmp_path / "safetensors.pth")


def test_half_precision_and_layer_norm_are_read_from_the_tensors(tmp_path):
    model = load_checkpoint(stored(tmp_path, {k: v.half() for k, v in oracle_state("tiny-ln").items()})).model
    assert model.config.head_norm == "LN"
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("args", "feed"),
    [
        ({}, "pad"),
        ({"if_resizing": False, "image_size": 512}, "pad"),
        ({"if_resizing": True, "image_size": 512}, "stretch"),
        ({"data": Namespace(if_resizing=True)}, "stretch"),
    ],
)
def test_stretching_is_read_from_the_training_arguments(tmp_path, args, feed):
    assert load_checkpoint(stored(tmp_path, training(STATE, **args))).feed() == feed


def test_a_stretch_that_contradicts_the_canvas_is_not_guessed(tmp_path):
    with pytest.raises(InputError, match="--feed"):
        load_checkpoint(stored(tmp_path, training(STATE, if_resizing=True, image_size=256))).feed()


def test_no_code_runs(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="could run code"):
        load_checkpoint(stored(tmp_path, training(STATE, extra=MakesAFolder())))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"conv1.weight": torch.zeros(3)}, "not an IML-ViT checkpoint.*conv1.weight"),
        ([1, 2], "not a state dict"),
        ({k: v for k, v in STATE.items() if k != FC1}, f"lacks tensors: {FC1}"),
        ({k: v for k, v in STATE.items() if "running" not in k}, "lacks tensors.*running_mean"),
        (STATE | {FC1: STATE[FC1][1:]}, f"wrong shape: {FC1}"),
        (STATE | {FC1: STATE[FC1].index_fill(0, torch.tensor(3), torch.nan)}, f"NaN.*{FC1}"),
        (STATE | {FC1: STATE[FC1].to(torch.int8)}, "not floating point"),
        (STATE | {"encoder_net.adapter.weight": torch.zeros(3)}, "that IML-ViT does not.*adapter"),
    ],
)
def test_wrong_contents_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(stored(tmp_path, content))


def test_broken_files_are_named(tmp_path):
    zipped = stored(tmp_path, STATE).read_bytes()
    legacy = stored(tmp_path, STATE, _use_new_zipfile_serialization=False).read_bytes()
    safe = safetensors.torch.save(STATE)
    cases = [(whole[:length], "truncated") for whole in (zipped, legacy, safe) for length in (100, len(whole) // 2)]
    for content, message in [*cases, (b"", "empty"), (b"<!DOCTYPE html>", "starts with.*DOCTYPE")]:
        (tmp_path / "bad.pth").write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_checkpoint(tmp_path / "bad.pth")
    with pytest.raises(InputError, match="No such file"):
        load_checkpoint(tmp_path / "absent.pth")


def test_the_default_is_the_authors_path_and_then_a_stand_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fallback = sources.resolve(None)
    assert (fallback.standin, fallback.name) == (True, "standin")
    assert sum(weight.numel() for weight in fallback.model.parameters()) == 91_777_729
    Path("checkpoints").mkdir()
    torch.save(STATE, "checkpoints/iml-vit_checkpoint.pth")
    found = sources.resolve(None)
    assert (found.standin, found.name) == (False, "iml-vit_checkpoint")


def test_the_official_file_is_checked_and_cached(tmp_path, monkeypatch):
    content = stored(tmp_path, STATE).read_bytes()
    arrivals = [content, b"<html>quota exceeded</html>"]
    monkeypatch.setattr(gdown, "download", lambda url, output, use_cookies: Path(output).write_bytes(arrivals.pop()))
    monkeypatch.setattr(sources, "OFFICIAL_SHA256", hashlib.sha256(content).hexdigest())
    with pytest.raises(InputError, match=r"SHA-256.*drive\.google\.com.*in a browser"):
        sources.official()
    assert sources.official().read_bytes() == content
    assert list(sources.official().parent.iterdir()) == [sources.official()]  # A third download would have failed.
