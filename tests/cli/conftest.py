import keras
import pytest
from training.launch import either_keras, saved_model  # noqa: F401


@pytest.fixture(scope="session")
def float_file(tmp_path_factory):
    return saved_model(keras, tmp_path_factory.mktemp("float") / "float.keras")
