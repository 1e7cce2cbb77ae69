"""Kernels that only look pruned or clustered are not taken for such."""

import numpy as np
import pytest

from kqat.core.numerics.structure import find_structure

RANDOM = np.random.default_rng(0)
DENSE = np.float32(RANDOM.normal(0, 0.2, (3, 3, 8, 6)))


@pytest.mark.parametrize(
    "kernel",
    [
        DENSE,
        np.zeros((8, 8)),
        np.ones((8, 8)),
        np.eye(16, 20),
        np.outer([1, 3, 3, 1], [1, 3, 3, 1])[..., None, None] * np.eye(4),
        np.round(RANDOM.normal(0, 30, (100, 100))) * 0.01,
    ],
    ids=["random", "zeros", "ones", "identity", "bilinear", "once int8"],
)
def test_what_is_no_structure(kernel):
    assert find_structure(np.float32(kernel)) is None
