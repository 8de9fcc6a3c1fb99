import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from imlvit_deploy.model.config import ModelConfig
from imlvit_deploy.model.edges import edge_band
from imlvit_deploy.model.reference.encoder import join_windows, split_windows
from imlvit_deploy.model.reference.loss import edge_loss
from imlvit_deploy.model.reference.model import ImlVit
from tests.support import CASES, EXPECTED, LAYOUTS, assert_close, oracle_images, oracle_model, oracle_state


@pytest.mark.parametrize("case", CASES)
def test_matches_the_authors_code(case):
    model = ImlVit(ModelConfig(*(CASES[case][key] for key in ("canvas", "width", "channels", "head_norm"))))
    assert {key: list(value.shape) for key, value in model.state_dict().items()} == LAYOUTS[case]
    model.load_state_dict(oracle_state(case))
    for image, expected in oracle_images(case):
        assert_close(model.eval().predict(image)[::5, ::5], expected, 1e-5)


def test_the_default_configuration_is_the_released_models():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in ImlVit(ModelConfig()).parameters()) == 91_777_729


@given(st.integers(1, 45), st.integers(1, 2))
def test_joining_windows_undoes_splitting_them(grid, batch):
    tokens = torch.arange(batch * grid * grid * 2.0).reshape(batch, grid, grid, 2)
    assert torch.equal(join_windows(split_windows(tokens), grid), tokens)


def test_loss_matches_the_authors_code():
    model, truth = oracle_model("tiny-bn"), EXPECTED["loss/mask"].squeeze()
    image, _ = next(oracle_images("tiny-bn"))
    loss = edge_loss(model(model.prepare(torch.from_numpy(image)[None])), [truth])
    assert np.array_equal(edge_band(truth), EXPECTED["loss/edge"].squeeze() > 0)
    assert loss.edge.item() == pytest.approx(EXPECTED["loss/edge_term"].item(), abs=1e-5)
    assert loss.total.item() == pytest.approx(EXPECTED["loss/total"].item(), abs=1e-5)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)), st.sampled_from([1, 3, 7]))
def test_the_band_is_where_a_cross_sees_both_kinds_of_pixel(truth, width):
    reach = width // 2
    for (y, x), found in np.ndenumerate(edge_band(truth, width)):
        seen = {*truth[max(0, y - reach) : y + reach + 1, x], *truth[y, max(0, x - reach) : x + reach + 1]}
        assert found == (len(seen) == 2)
