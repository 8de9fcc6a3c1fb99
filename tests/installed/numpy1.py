"""A pytest plugin for .ci/lowest. The tests pass `strict` to `assert_allclose`, which NumPy 1 does not take."""

import numpy as np

loose = np.testing.assert_allclose


def assert_allclose(actual, desired, *arguments, strict=False, **options):
    if strict:
        actual, desired = np.asarray(actual), np.asarray(desired)
        assert (actual.shape, actual.dtype) == (desired.shape, desired.dtype)
    loose(actual, desired, *arguments, **options)


np.testing.assert_allclose = assert_allclose
