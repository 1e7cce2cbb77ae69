"""Fixtures for every test. `K` is each installed Keras in turn."""

import os
import subprocess

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The models are tiny, and the workers of pytest-xdist already fill the cores.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# Each export starts a process, which otherwise spends a fifth of its time on NumPy's threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from forking import forking_run

from kqat.core import compat
from kqat.formats.litert.running import worker


@pytest.fixture(autouse=True)
def seeded():
    """What kqat makes of a model depends on its weights, which no earlier test may change."""
    compat.KERASES[0].utils.set_random_seed(0)


@pytest.fixture(params=compat.KERASES, ids=lambda module: module.__name__)
def K(request):
    request.param.utils.set_random_seed(0)
    yield request.param
    request.param.mixed_precision.set_global_policy("float32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "q.tflite"


@pytest.fixture(scope="session")
def _forking_run(tmp_path_factory):
    with forking_run(worker.__file__, tmp_path_factory.mktemp("worker")) as run:
        yield run


@pytest.fixture
def forked_workers(request, monkeypatch):
    """Exports try out their files in a forked process, which starts sooner than a new one."""
    if hasattr(os, "fork"):
        monkeypatch.setattr(subprocess, "run", request.getfixturevalue("_forking_run"))
