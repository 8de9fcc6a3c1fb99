import json
from argparse import Namespace
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from imlvit_deploy import InputError
from imlvit_deploy.model.reference.checkpoint import NOTES, load_checkpoint
from imlvit_deploy.model.reference.feeding import Choices
from imlvit_deploy.model.reference.sources import standin
from imlvit_deploy.model.reference.state import CANVASES, with_canvas
from tests.support import MICRO, assert_close


@cache
def state(canvas=1024, prefix=""):
    return {prefix + key: value for key, value in standin(replace(MICRO, canvas=canvas)).state_dict().items()}


def five_keys(tensors, **args):
    return {"model": tensors, "optimizer": {}, "epoch": 3, "scaler": {}, "args": Namespace(**args)}


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, **choices):
        torch.save(content, tmp_path / "model.pth")
        return load_checkpoint(tmp_path / "model.pth", Choices(**choices))

    return save_and_load


def fed(checkpoint):
    return checkpoint.feed(), checkpoint.model.config.canvas


@pytest.mark.parametrize(
    ("record", "feed"),
    [
        ({"args": Namespace(if_resizing=True, if_padding=False, image_size=128)}, "stretch"),
        ({"args": Namespace(if_resizing=False, if_padding=True, image_size=128)}, "pad"),
        ({"args": Namespace(if_resizing=False)}, "pad"),
        ({"args": Namespace(data=Namespace(if_resizing=True))}, "stretch"),
        ({"hyper_parameters": {"if_resizing": True, "image_size": 128}}, "stretch"),
        ({"datamodule_hyper_parameters": {"sets": [{"is_padding": True, "image_size": (128, 128)}]}}, "pad"),
        ({"config": SimpleNamespace(if_resizing=np.True_, image_size=np.int64(128))}, "stretch"),
        ({"if_resizing": "False"}, "pad"),
        ({"feed": "stretch"}, "stretch"),
    ],
)
def test_a_recorded_feed_is_read_wherever_it_is_kept(load, record, feed):
    checkpoint = load({"state_dict": state(128, "net."), **record})
    assert (fed(checkpoint), checkpoint.remarks) == ((feed, 128), ())


@pytest.mark.parametrize("metadata", [{"if_resizing": "True"}, {"args": json.dumps({"if_resizing": True})}])
def test_a_feed_is_read_from_safetensors_metadata(tmp_path, metadata):
    safetensors.torch.save_file(state(), tmp_path / "model.safetensors", metadata)
    assert load_checkpoint(tmp_path / "model.safetensors").feed() == "stretch"


@pytest.mark.parametrize("content", [state(), five_keys(state(), edge_broaden=7)])
def test_padding_is_assumed_for_the_authors_layouts_and_said_to_be(load, content):
    assumed = load(content)
    assert fed(assumed) == ("pad", 1024) and "Padding is assumed" in assumed.remarks[0]
    told = load(content, feed="stretch")
    assert (fed(told), told.remarks) == (("stretch", 1024), ())
    with pytest.raises(InputError, match="--feed"):
        load(content, canvas=512).feed()


@pytest.mark.parametrize(
    "content",
    [
        state(512),
        five_keys(state(512)),
        {"model": state()},
        {"model": state(), "f1": np.array([0.4])},
        {"epoch": 3, "model_state_dict": state()},
        state(prefix="module."),
        state() | {"n_averaged": torch.tensor(9)},
        five_keys(state()) | {"scheduler": {}},
        {"model": state(), "args": Namespace(if_resizing=False, if_padding=False)},
        five_keys(state(), if_resizing=False, if_padding=False),
        five_keys(state(), if_resizing=True, if_padding=True),
        five_keys(state(), train={"if_resizing": True}, test={"if_resizing": False}),
    ],
)
def test_any_other_feed_is_asked_for(load, content):
    with pytest.raises(InputError, match=r"model\.pth.*--feed pad.*--feed stretch") as refusal:
        load(content).feed()
    assert "--canvas" not in str(refusal.value)
    assert load(content, feed="pad").feed() == "pad"


@pytest.mark.parametrize(
    "content",
    [
        five_keys(state(prefix="base_model."), if_predict_mask=False),
        five_keys(state(), if_predict_mask=True),
        state(prefix="module.base_model."),
    ],
)
def test_forensichub_is_asked_for_its_size_and_feed(load, content):
    for choices, wanted in [
        ({}, "--canvas N.*--feed pad"),
        ({"feed": "pad"}, "--canvas N"),
        ({"canvas": 256}, "--feed"),
    ]:
        with pytest.raises(InputError, match=wanted):
            load(content, **choices).feed()
    assert fed(load(content, canvas=256, feed="stretch")) == ("stretch-bicubic", 256)


@pytest.mark.parametrize(("flag", "feed"), [("if_resizing", "stretch"), ("if_padding", "pad")])
def test_a_recorded_size_is_the_canvas_unless_it_is_overridden(load, flag, feed):
    content = five_keys(state(), image_size=512, **{flag: True})
    recorded, overridden = load(content), load(content, canvas=1024)
    assert fed(recorded) == (feed, 512) and "The canvas is 512" in recorded.remarks[0]
    assert fed(overridden) == (feed, 1024) and "512x512; --canvas 1024 overrides" in overridden.remarks[0]


@pytest.mark.parametrize(
    "args",
    [
        {"image_size": 512},
        {"if_resizing": True, "pretraining": {"img_size": 224}},
        {"if_resizing": True, "image_size": 500},
        {"if_resizing": True, "image_size": [256, 512]},
        {"if_resizing": True, "image_size": 256, "test": {"image_size": 1024}},
    ],
)
def test_a_doubtful_size_is_asked_for(load, args):
    with pytest.raises(InputError, match=r"records images of.*--canvas N"):
        load(five_keys(state(), **args), feed="stretch").feed()


@settings(max_examples=10)
@given(st.sampled_from(CANVASES))
def test_another_canvas_resizes_the_global_blocks_tables_and_nothing_else(canvas):
    model = standin(replace(MICRO, canvas=256))
    resized = with_canvas(model, canvas)
    assert resized.config == replace(MICRO, canvas=canvas)
    rows = 2 * canvas // 16 - 1
    centres = (np.arange(rows) + 0.5) * 31 / rows - 0.5
    for (key, old), new in zip(model.state_dict().items(), resized.state_dict().values(), strict=True):
        if "rel_pos" in key and len(old) == 31:
            expected = np.stack([np.interp(centres, np.arange(31), column) for column in old.numpy().T], axis=1)
            assert_close(new.numpy(), expected.astype(np.float32), 1e-5)
        else:
            assert torch.equal(old, new)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"canvas": 250}, "--canvas must be a multiple of 16 from 64 to 1536"),
        ({"canvas": 0}, "--canvas must be"),
        ({"canvas": 2048}, "--canvas must be"),
        ({"longest_side": 0}, "at least 16"),
        ({"longest_side": 1025}, "more than the canvas, 1024"),
        ({"longest_side": 512, "canvas": 256}, "more than the canvas, 256"),
        ({"longest_side": 512, "feed": "stretch"}, "fed by stretching"),
    ],
)
def test_impossible_options_are_named(load, choices, message):
    with pytest.raises(InputError, match=message):
        load(state(), **choices)


@pytest.mark.parametrize(
    ("choices", "longest_side"),
    [({}, 512), ({"longest_side": 700}, 700), ({"longest_side": 1024}, None), ({"feed": "stretch"}, None)],
)
def test_a_bundles_notes_hold_until_they_are_overridden(tmp_path, choices, longest_side):
    notes = {"feed": "pad", "standin": "true", "longest_side": "512"}
    safetensors.torch.save_file(state(), tmp_path / "reference.safetensors", {NOTES: json.dumps(notes)})
    checkpoint = load_checkpoint(tmp_path / "reference.safetensors", Choices(**choices))
    assert checkpoint.standin and checkpoint.longest_side == longest_side
    assert checkpoint.feed() == choices.get("feed", "pad")
