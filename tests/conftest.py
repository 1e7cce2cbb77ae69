import os
import re

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The models are tiny, and the workers of pytest-xdist already fill the cores.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

import pytest

from kqat import compat


@pytest.fixture(params=compat.KERASES, ids=lambda module: module.__name__)
def K(request):
    request.param.utils.set_random_seed(0)
    yield request.param
    request.param.mixed_precision.set_global_policy("float32")


# `pytest -m quick`: the tests whose ids match, on Keras 3 only.
QUICK = re.compile(
    r"tests/(convert/|numerics/test_grid|litert/test_targets)"
    r"|tests/test_(operators|private_names|errors|rounding|losses|ranges)\.py"
    r"|test_the_file_is_the_model|test_every_structure_reloads|test_values_and_gradients"
    r"|test_the_standard_callbacks|test_help_explains|test_released_signatures_stay"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if QUICK.search(item.nodeid) and "[tf_keras" not in item.nodeid:
            item.add_marker(pytest.mark.quick)
