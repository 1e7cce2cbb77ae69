import keras
import pytest
from training.launch import saved_model


@pytest.fixture(scope="session")
def float_file(tmp_path_factory):
    return saved_model(keras, tmp_path_factory.mktemp("float") / "float.keras")
