import pytest
from hypothesis import given
from hypothesis import strategies as st

from imlvit_deploy.images.flatness import flat_share
from tests.support import picture


@given(st.integers(16, 200), st.integers(16, 200), st.integers(0, 200), st.integers(0, 255))
def test_it_counts_the_whole_patches_of_one_colour(height, width, flat_rows, level):
    image = picture(height, width)
    image[:flat_rows] = level
    assert flat_share(image) == pytest.approx(min(flat_rows, height) // 16 / (height // 16))
    assert flat_share(image[:15]) == 0
