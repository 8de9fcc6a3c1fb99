"""A JPEG that only lacks its end marker is read, and one that is cut short is not."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFile

from imlvit_deploy import EncodedImage, InputError
from imlvit_deploy.images.read import read_photo
from imlvit_deploy.images.synthetic import synthetic_photo

PIXELS = synthetic_photo(24, 40, 0)
KINDS = {
    "baseline": ("RGB", {}),
    "optimised": ("RGB", {"optimize": True, "subsampling": 0}),
    "grey": ("L", {}),
    "cmyk": ("CMYK", {}),
    "restarts": ("RGB", {"restart_marker_blocks": 1}),
    "progressive": ("RGB", {"progressive": True}),
    "progressive with restarts": ("RGB", {"progressive": True, "restart_marker_rows": 1}),
    "with a thumbnail's markers": ("RGB", {"comment": b"\xff\xd8\xff\xda\x00\x02\xff\xd9."}),
}


def jpeg(kind, pixels=PIXELS):
    mode, options = KINDS[kind]
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, "JPEG", quality=92, **options)
    return file.getvalue()


def read(content):
    return read_photo(EncodedImage(content, "a.jpg")).pixels


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", [b"", b"\xff", bytes(500), b"\xff\xd9 a video follows \xff\xda"])
def test_a_whole_scan_gives_the_whole_picture(kind, ending):
    assert np.array_equal(read(jpeg(kind)[:-2] + ending), read(jpeg(kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_flat_picture_whose_data_ends_in_zeros_is_whole_too(kind):
    pixels = np.pad(PIXELS, ((0, 200), (0, 0), (0, 0)), constant_values=255)
    assert np.array_equal(read(jpeg(kind, pixels)[:-2]), read(jpeg(kind, pixels)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_anywhere_is_refused(kind):
    whole = jpeg(kind)
    markers = [place for place in range(4, len(whole) - 2) if whole[place] == 0xFF and whole[place + 1]]
    around_markers = {place + step for place in markers for step in range(3)}
    for length in around_markers | {*range(4, len(whole) - 2, 17), *range(len(whole) - 20, len(whole) - 2)}:
        with pytest.raises(InputError, match=r"a\.jpg.*truncated"):
            read(whole[:length])


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_in_place_of_lost_data_are_not_taken_for_it(kind):
    with pytest.raises(InputError, match="truncated"):
        read(jpeg(kind)[:-30] + bytes(4096))


def test_the_host_programs_tolerance_of_cut_files_does_not_apply(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(InputError, match="truncated"):
        read(jpeg("baseline")[:-100])
