import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, jaccard_score, roc_auc_score, roc_curve

from imlvit_deploy.commands.evaluate.metrics import F1Curve, auc, score
from imlvit_deploy.commands.evaluate.robustness import blurred, downscaled, noisy
from imlvit_deploy.commands.evaluate.screening import operating_point, recall_curve
from imlvit_deploy.model.edges import edge_band
from tests.commands.evaluate.support import TRUTH

SCORES = st.lists(st.integers(0, 12), min_size=1, max_size=40).map(lambda values: np.array(values) / 12)


def random_case(seed, levels):
    random = np.random.default_rng(seed)
    probability = (random.integers(0, levels + 1, TRUTH.shape) / levels).astype(np.float32)
    return probability, np.roll(TRUTH, random.integers(0, 60, 2), (0, 1))


@given(st.integers(0, 10**6), st.sampled_from([2, 5, 1000]), st.sampled_from([0.2, 0.5, 0.937]))
def test_metrics_agree_with_scikit_learn(seed, levels, threshold):
    probability, truth = random_case(seed, levels)
    mask, band, scores = probability > threshold, edge_band(truth), score(probability, truth, threshold)
    assert scores.f1 == pytest.approx(f1_score(truth.ravel(), mask.ravel()))
    assert scores.iou == pytest.approx(jaccard_score(truth.ravel(), mask.ravel()))
    assert scores.auc == pytest.approx(roc_auc_score(truth.ravel(), probability.ravel()))
    assert scores.edge_f1 == pytest.approx(f1_score(truth[band], mask[band]))


def test_undefined_metrics_are_absent_not_zero():
    whole = score(np.zeros((9, 9), np.float32), np.ones((9, 9), bool))
    assert (whole.f1, whole.auc, whole.edge_f1) == (0, None, None)


@given(st.integers(0, 10**6), st.sampled_from([10, 100, 1000]))
def test_each_point_of_the_curve_is_the_f1_at_that_threshold(seed, levels):
    cases = [random_case(seed + index, levels) for index in range(2)]
    curve = F1Curve(0.123)
    for case in cases:
        curve.add(*case)
    points = {point.threshold: point.f1 for point in curve.points()}
    for threshold in (0.01, 0.1, 0.123, 0.3, 0.7, 0.99):
        assert points[threshold] == pytest.approx(np.mean([score(*case, threshold).f1 for case in cases]))


def test_the_best_threshold_is_the_nearest_of_equals():
    curve = F1Curve(0.5)
    curve.add(np.where(TRUTH, 0.305, 0.1).astype(np.float32), TRUTH)
    assert (curve.best().threshold, curve.best().f1) == (0.3, 1)


@given(SCORES, SCORES, st.sampled_from([0, 0.05, 0.1, 0.29, 0.5, 0.99]))
def test_image_level_figures_agree_with_scikit_learn(tampered, authentic, rate):
    labels, scores = [1] * len(tampered) + [0] * len(authentic), [*tampered, *authentic]
    false_alarms, recall, _ = roc_curve(labels, scores, drop_intermediate=False)
    point = operating_point(tampered, authentic, rate)
    assert point.recall == pytest.approx(recall[false_alarms <= rate].max())
    assert point.false_alarms == np.mean(authentic > point.score) <= rate
    assert auc(tampered, authentic) == pytest.approx(roc_auc_score(labels, scores))
    assert recall_curve(tampered, authentic) == list(zip(false_alarms, recall, strict=True))


def test_degradations_have_the_stated_strength():
    grey = np.full((200, 300, 3), 128, np.uint8)
    assert noisy(grey, 11).var() == pytest.approx(11, rel=0.03)
    assert noisy(grey, 11).mean() == pytest.approx(128, abs=0.05)
    assert noisy(grey * 0, 23).max() < 40
    assert downscaled(grey, 25).shape == (50, 75, 3)
    assert downscaled(grey[:1, :2], 25).shape == (1, 1, 3)
    line = np.zeros((40, 40, 3), np.uint8)
    line[20] = 255
    assert np.count_nonzero(blurred(line, 7)[:, 0, 0]) == 7
