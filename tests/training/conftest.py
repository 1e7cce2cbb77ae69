import pytest

from kqat import compat


@pytest.fixture(params=compat.KERASES, ids=lambda module: module.__name__)
def either_keras(request):
    request.param.utils.set_random_seed(0)
    return request.param
