"""The fixtures of every test: a fixed seed, and `K`, which is each installed Keras in turn."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The models are tiny, and the workers of pytest-xdist already fill the cores.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# Each export starts a process, which otherwise spends a fifth of its time on NumPy's threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

from kqat.core import compat


@pytest.fixture(autouse=True)
def seeded():
    """What kqat makes of a model depends on its weights, which no earlier test may change."""
    compat.KERASES[0].utils.set_random_seed(0)


@pytest.fixture(params=compat.KERASES, ids=lambda module: module.__name__)
def K(request):
    request.param.utils.set_random_seed(0)
    yield request.param
    request.param.mixed_precision.set_global_policy("float32")
