import os
import re

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The models are tiny, and the workers of pytest-xdist already fill the cores.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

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


# `pytest -m quick`: the tests whose ids match, on Keras 3 only.
QUICK = re.compile(
    r"tests/(.*test_(capture|passes)|core/numerics/test_grid|formats/litert/test_targets)"
    r"|/test_(operators|private_names|errors|rounding|losses|ranges)\.py"
    r"|test_the_file_is_the_model|test_every_structure_reloads|test_values_and_gradients"
    r"|test_the_standard_callbacks|test_help_explains|test_released_signatures_stay"
)

# `pytest -m slow`: further cases of what other tests cover. A plain `pytest` leaves them out.
SLOW = re.compile(
    r"under_xla\[(?!Conv2D\]|Dense|BatchN|LayerN|MultiHead|UpSampling2D|Dropout|Embedding)"
    r"|test_it_learns_as_the_float_model_does\[tf_keras|test_a_random_graph_learns"
    r"|test_it_answers_as_in_float\[tf_keras-(?!lstm\]|masked lstm|convolutional)"
    r"|test_it_learns_as_in_float\[encoder|test_it_trains_saves_and_freezes\[keras"
    r"|test_the_table_of_layers_is_true\[Recurrent|channels first in a cell"
    r"|test_two_workers_resume|test_lenet_under_float16|test_resnet_from_scratch"
    r"|test_in_4_and_16_bits\[more-"
    r"|after_a_plain_import\[after|test_every_sample_at_every_width\[[012]"
    r"|test_(training|structure|recurrent|parts|custom_gradients|run|losses|ranges|precision)\.py::"
    r"(?!test_the_standard_callbacks|test_bn_and_ranges|test_a_model_in_tfmot|test_it_answers_as)"
    r".*\[tf_keras"
    r"|exports_integers_only\[keras-mixed_float16|test_resnet_on_binary_batches"
    r"|test_it_answers_as_in_float\[keras-(bidirectional|stacked|convolutional|called|lstm [sro])"
    r"|test_it_learns_as_the_float_model_does\[keras-(?!conv|att|act|merges|tied|custom|embed)"
    r"|test_streams\[(?!causal|temporal|strided|steered|spectro)"
    r"|test_workers_with_other_flags"
    r"|test_(reports|decisions|mending|streaming|budgets|annotate)\.py::"
    r"(?!test_a_tfmot|test_padding).*\[tf_keras|only_float_island\[tf_keras"
    r"|depends_on_the_ranges\[attention|from_its_last_batch\[keras-1"
    r"|test_the_stream_is_the_clip\[stacked|without_training\[short_mobilenet-shape3"
)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
        if QUICK.search(item.nodeid) and "[tf_keras" not in item.nodeid:
            item.add_marker(pytest.mark.quick)
