"""Reading `.h5` files and Keras SavedModels by their configuration and their weights alone."""

import json
import os
from pathlib import Path
from typing import Any

import keras
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

from kqat.core.compat.kerases import Model, tf_keras


def load_h5(path: Path, keras_version: str) -> Model:
    """With the Keras that wrote it, and without compiling."""
    module = keras if keras_version.startswith("3.") else tf_keras
    return module.models.load_model(os.fspath(path), compile=False, safe_mode=True)


def saved_model_config(folder: Path) -> dict[str, Any] | None:
    """The model's class and configuration. None if Keras did not save one there."""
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
    """TensorFlow's own loader would run the graphs in the folder, which can do anything."""
    model = tf_keras.models.model_from_json(json.dumps(config))
    status = model.load_weights(os.fspath(folder / "variables" / "variables"))
    status.expect_partial().assert_existing_objects_matched()
    return model
