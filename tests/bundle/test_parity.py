import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.bundle.probes import Probe


@pytest.mark.parametrize(
    ("precision", "passing", "failing"),
    [
        ("fp32", (9e-5, 9e-5, 0.1), [(0, 1.1e-4, 0)]),
        ("fp16", (3e-3, 5e-2, 0.003), [(3.1e-3, 0, 0), (0, 0.051, 0), (0, 0, 0.0031)]),
        ("bf16", (1.5e-2, 0.25, 0.015), [(0.016, 0, 0), (0, 0.26, 0), (0, 0, 0.016)]),
    ],
)
def test_the_limits(precision, passing, failing):
    assert Parity(*passing).passes(precision)
    assert not any(Parity(*figures).passes(precision) for figures in failing)
    broken = Parity.between(np.array([0.1, np.nan]), np.array([0.1, 0.2]))
    assert not Parity.worst([Parity(0, 0, 0), broken, Parity(0, 0, 0)]).passes(precision)


@given(st.floats(-60, 60), st.floats(1, 20))
def test_the_same_fault_is_judged_alike_whatever_the_bias_and_steepness(shift, gain):
    random = np.random.default_rng(0)
    logits, fault = random.normal(0, 3, (32, 32)), random.normal(0, 0.2, (32, 32))
    unseen = np.zeros((128, 128), np.float32)

    def judged(shift, gain):
        expected, actual = ((shift + gain * values).astype(np.float32) for values in (logits, logits + fault))
        return Parity.on_probe(unseen, actual, Probe(unseen, unseen, expected), gain)

    assert judged(shift, gain).mean == pytest.approx(judged(0, 1).mean, rel=1e-3)
    assert not judged(shift, gain).passes("fp16")
