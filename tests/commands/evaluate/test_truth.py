import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from imlvit_deploy import InputError
from imlvit_deploy.commands.evaluate.data.polarity import settle_polarity
from imlvit_deploy.commands.evaluate.data.sources import read_datasets
from imlvit_deploy.commands.evaluate.data.truth import read_truth
from tests.commands.evaluate.support import MASK, TRUTH, write_set
from tests.support import orientation_tag, picture, save

TWO_LABELS = (TRUTH * (1 + (np.arange(80) > 40))).astype(np.uint8)


def painted(inside, outside):
    return np.where(TRUTH[..., None], np.uint8(inside), np.uint8(outside))


MASKS = {
    "white.png": MASK,
    "one-bit.png": TRUTH,
    "either-side-of-grey.png": np.where(TRUTH, 128, 127).astype(np.uint8),
    "labels.png": TWO_LABELS,
    "labels-in-rgb.png": np.dstack([TWO_LABELS] * 3),
    "16-bit-white.png": TRUTH * np.uint16(65535),
    "16-bit-255.tif": TRUTH * np.uint16(255),
    "16-bit-labels.png": TWO_LABELS * np.uint16(1000),
    "32-bit.tif": TRUTH.astype(np.int32),
    "float.tif": np.where(TRUTH, 0.9, 0.1).astype(np.float32),
    "red-on-black.png": painted([255, 0, 0], [0, 0, 0]),
    "alpha-on-black.png": painted([0, 0, 0, 255], [0, 0, 0, 0]),
    "alpha-on-white.png": painted([255, 255, 255, 255], [255, 255, 255, 0]),
    "faint-alpha.png": painted([255, 0, 0, 90], [255, 0, 0, 0]),
    "grey-and-alpha.png": painted([0, 255], [0, 0]),
    "alpha-on-the-photo.png": np.dstack([picture(60, 80), MASK]),
    "opaque.png": painted([255, 255, 255, 255], [0, 0, 0, 255]),
    "white-but-clear.png": painted([255, 255, 255, 0], [0, 0, 0, 255]),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_as_data_sets_store_them(tmp_path, name):
    path = save(tmp_path / name, MASKS[name])
    assert np.array_equal(read_truth(path), TRUTH)
    assert np.array_equal(read_truth(path, "black"), ~TRUTH)


@given(st.integers(1, 255), st.sampled_from([np.uint8, np.uint16]))
def test_any_one_number_on_zero_is_the_region(tmp_path_factory, label, dtype):
    assert np.array_equal(read_truth(save(tmp_path_factory.mktemp("mask") / "m.png", TRUTH * dtype(label))), TRUTH)


@pytest.mark.parametrize(
    ("indices", "palette"),
    [
        (TWO_LABELS, [0, 0, 0, 128, 0, 0, 224, 224, 192]),
        (TWO_LABELS, [0, 0, 0, 1, 1, 1, 2, 2, 2]),
        (TWO_LABELS, [0] * 9),
        ((~TRUTH).astype(np.uint8), [255, 255, 255, 0, 0, 0]),
    ],
)
def test_palette_masks(tmp_path, indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    image.save(tmp_path / "mask.png")
    assert np.array_equal(read_truth(tmp_path / "mask.png"), TRUTH)


@pytest.mark.parametrize("polarity", ["white", "black"])
def test_columbias_green_is_tampered_whatever_the_polarity(tmp_path, polarity):
    path = save(tmp_path / "edgemask.jpg", painted([0, 200, 0], [200, 0, 0]))
    assert (read_truth(path, polarity) != TRUTH).mean() < 0.002


@pytest.mark.parametrize("name", ["mask.png", "mask.tif"])
def test_a_mask_stays_on_its_stored_grid(tmp_path, name):
    corner = np.tri(60, 80, -20, dtype=bool)
    assert np.array_equal(read_truth(save(tmp_path / name, corner * np.uint8(255), exif=orientation_tag(6))), corner)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("black.png", np.zeros_like(MASK)),
        ("black.jpg", np.zeros_like(MASK)),
        ("clear.png", painted([255, 255, 255, 0], [255, 255, 255, 0])),
        ("nearly-opaque.png", painted([0, 0, 0, 254], [0, 0, 0, 255])),
    ],
)
def test_an_empty_mask_marks_nothing(tmp_path, name, pixels):
    assert not read_truth(save(tmp_path / name, pixels)).any()


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("noise.png", np.random.default_rng(0).integers(0, 4, TRUTH.shape, np.uint8)),
        ("no-zero.png", TRUTH + np.uint8(1)),
        ("dim.jpg", TRUTH * np.uint8(9)),
        ("red-on-blue.png", painted([255, 0, 0], [0, 0, 255])),
        ("label-and-ignored.png", np.where(np.arange(80) == 16, MASK, TRUTH).astype(np.uint8)),
        ("negative.tif", TRUTH - np.float32(0.5)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_mask_is_refused_rather_than_guessed_at(tmp_path, name, pixels):
    with pytest.raises(InputError, match=f"{name}: it has"):
        read_truth(save(tmp_path / name, pixels))


def test_each_set_has_its_own_polarity(tmp_path):
    paths = [write_set(tmp_path / "usual"), write_set(tmp_path / "dso", mask=255 - MASK)]

    def settled(*choices):
        sets = read_datasets(paths)
        settle_polarity(sets, choices)
        return [one.polarity for one in sets]

    assert settled("dso=black") == ["white", "black"]
    assert settled("dso=white") == ["white", "white"]
    for choices, cause in [
        ((), "pass --tampered dso=black"),
        (("black",), "pass --tampered usual=white"),
        (("nist=black",), "usual, dso"),
        (("green",), "white, black"),
    ]:
        with pytest.raises(InputError, match=cause):
            settled(*choices)
