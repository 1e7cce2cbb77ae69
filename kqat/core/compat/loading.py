"""Opening model files with the Keras that wrote them: `.keras`, `.h5` and Keras SavedModels.

Only a file's configuration and its weights are read. `training/model_files.py` inspects the
configuration for unsafe content before it calls the loaders here.
"""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import keras
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

from kqat.core.compat.kerases import Model, tf_keras
from kqat.core.errors import KqatError
from kqat.core.files import PathLike, expanded


def load_model(path: PathLike) -> Model:
    """Open a `.keras` file with the Keras that wrote it, in safe mode and without compiling.

    Raises:
        KqatError: If the file cannot be read, or is not a whole `.keras` archive.
    """
    try:
        with zipfile.ZipFile(expanded(path)) as archive:
            version = json.loads(archive.read("metadata.json"))["keras_version"]
    except OSError as error:
        raise KqatError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise KqatError(
            f"'{path}' is not a whole .keras file. Write one with model.save('NAME.keras')."
        ) from error
    module = tf_keras if version.startswith("2.") else keras
    return module.models.load_model(os.fspath(expanded(path)), compile=False, safe_mode=True)


def load_h5(path: Path, keras_version: str) -> Model:
    """Open an `.h5` file without compiling. `keras_version`, from the file, selects the Keras."""
    module = keras if keras_version.startswith("3.") else tf_keras
    return module.models.load_model(os.fspath(path), compile=False, safe_mode=True)


def saved_model_config(folder: Path) -> dict[str, Any] | None:
    """Read the "class_name" and "config" of the Keras model in a SavedModel folder.

    Returns None if the folder has no readable Keras configuration.
    """
    try:
        if (folder / "keras_metadata.pb").exists():
            nodes = SavedMetadata.FromString((folder / "keras_metadata.pb").read_bytes()).nodes
            text = next(node.metadata for node in nodes if node.node_id == 0)
        else:  # up to TensorFlow 2.4, it was part of the graph
            graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]
            text = graph.object_graph_def.nodes[0].user_object.metadata
        metadata = json.loads(text)
        config = metadata.get("model_config") or metadata
        return {"class_name": config["class_name"], "config": config["config"]}
    except (DecodeError, StopIteration, IndexError, ValueError, KeyError, AttributeError):
        return None


def load_saved_model(folder: Path, config: dict[str, Any]) -> Model:
    """Build a `tf_keras` model from `saved_model_config`'s result, and load the folder's weights.

    TensorFlow's own loader is avoided. It would run the graphs in the folder, which can do
    anything.
    """
    model = tf_keras.models.model_from_json(json.dumps(config))
    status = model.load_weights(os.fspath(folder / "variables" / "variables"))
    status.expect_partial().assert_existing_objects_matched()
    return model
