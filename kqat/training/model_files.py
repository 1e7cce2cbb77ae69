"""Opening a saved model that may come from anyone, for the commands.

A saved model's configuration names classes and functions, which Keras imports and calls. So the
configuration is read first, and the file is refused unless it names only the layers and pure
functions of Keras, keras-hub, TensorFlow, tfmot and kqat. Sizes are checked before any weights are
read. This is no sandbox: Keras's loader still parses the file.
"""

import functools
import importlib
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from kqat.core import KqatError, compat, expanded
from kqat.ir import OPS
from kqat.training.data.limits import check_size, open_archive

_REMEDY = (
    "The command runs no code from a file: load a model with Lambda or custom layers in Python, "
    "and call kqat there."
)
# What reading a damaged archive or configuration raises.
_DAMAGE = (KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)
_PACKAGES = ("keras", "tf_keras", "kqat", "tensorflow_model_optimization", "keras_hub")
# Keras's own classes that run code, or load graphs, of the file's choosing.
_CODE_CLASSES = ("Lambda", "__lambda__", "__typespec__", "ClassMethod", "TFSMLayer")
# Where a class is expected, tf_keras also takes a function, such as one that downloads a file.
_CLASS_NAME = re.compile(r"(.*>)?(_?[A-Z]\w*|__[a-z_]+__)")
# The modules whose functions only compute on tensors. A TFOpLambda layer may call these.
_PURE_MODULES = frozenset(
    f"tensorflow.python.ops.{name}"
    for name in """array_ops array_ops_stack clip_ops gen_array_ops gen_image_ops gen_math_ops
    gen_nn_ops image_ops_impl linalg_ops manip_ops math_ops nn_impl nn_ops sort_ops
    special_math_ops tensor_getitem_override tensor_math_operator_overrides""".split()  # noqa: SIM905
) | {"tensorflow.python.framework.tensor_conversion"}


def load_model(path: str | Path) -> Any:
    """Open a `.keras` file of either Keras, within the size limit and in safe mode.

    Args:
        path: The file. It may begin with `~`.

    Returns:
        The model, not compiled.

    Raises:
        KqatError: The file is damaged, is too large, or names code that kqat does not trust.
    """
    path = expanded(path)
    if path.suffix != ".keras":
        raise KqatError(f"'{path}' is not a .keras file. Write one with model.save('NAME.keras').")
    return _load_if_harmless(path, _read_config(path), lambda: compat.load_model(path))


def load_any_model(path: Path) -> Any:
    """Open a saved Keras model in any format, with the checks of `load_model`.

    Args:
        path: A `.keras` or `.h5` file, or a Keras SavedModel's folder or its `saved_model.pb`.

    Returns:
        The model, not compiled.

    Raises:
        KqatError: The path holds no such model, or it fails a check.
    """
    if not path.exists():
        raise KqatError(f"There is no '{path}'. Check the path.")
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        return _load_saved_model(path if path.is_dir() else path.parent)
    if path.suffix != ".keras" and not (path.is_file() and h5py.is_hdf5(path)):
        raise KqatError(
            f"'{path}' is not a .keras or .h5 file, nor a SavedModel's folder. Write one with "
            "model.save('NAME.keras')."
        )
    if not h5py.is_hdf5(path):
        return load_model(path)
    config, version = _read_h5(path)
    return _load_if_harmless(path, config, lambda: compat.load_h5(path, version))


def _load_saved_model(folder: Path) -> Any:
    """Rebuild a SavedModel from its layers' configuration and weights. Its graphs never run."""
    config = compat.saved_model_config(folder)
    if config is None:
        raise KqatError(
            f"'{folder}' holds TensorFlow's graphs, but no layers that Keras can build again. "
            "Save the Keras model itself, with model.save('NAME.keras')."
        )
    check_size(folder, sum(file.stat().st_size for file in folder.glob("variables/*")))
    return _load_if_harmless(folder, config, lambda: compat.load_saved_model(folder, config))


def _read_h5(path: Path) -> tuple[Any, str]:
    """The model's configuration, and the version of the Keras that wrote it."""
    try:
        with h5py.File(path, "r") as file:
            check_size(path, _own_bytes(file, path, set()))
            config, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "")
        parsed = None if config is None else json.loads(config)
    except KqatError:
        raise
    except (OSError, *_DAMAGE) as error:
        raise KqatError(f"'{path}' is not a whole .h5 file. Save or copy it again.") from error
    if parsed is None:
        raise KqatError(
            f"'{path}' holds only weights, and no model. Build the model in Python, load them, "
            "and write it whole with model.save('NAME.keras')."
        )
    return parsed, version.decode() if isinstance(version, bytes) else str(version)


def _own_bytes(group: h5py.Group, path: Path, seen: set[Any]) -> int:
    """The bytes in an HDF5 group's arrays, at any depth.

    HDF5 lets an array lie in any other file, which is refused. `seen` holds the groups already
    counted, as links may form a cycle.
    """
    size = 0
    for name in group:
        item = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise KqatError(f"'{path}' takes '{name}' from elsewhere. Save the model whole.")
        if isinstance(item, h5py.Dataset):
            size += item.nbytes
        elif isinstance(item, h5py.Group) and item.id not in seen:
            seen.add(item.id)
            size += _own_bytes(item, path, seen)
    return size


def _load_if_harmless(path: Path, config: Any, load: Callable[[], Any]) -> Any:
    """Call `load` unless `config` names untrusted code, and turn its failure into a KqatError."""
    # tf_keras's safe mode refuses only bytecode: it imports and calls whatever a file names.
    for entry in _dictionaries(config):
        if code := _code_named_by(entry):
            raise KqatError(f"Cannot load '{path}', which uses '{code}'. {_REMEDY}")
    if any(str(x.get("module")).startswith("keras_hub") for x in _dictionaries(config)):
        _import_keras_hub(path)
    try:
        return load()
    except KqatError:
        raise
    except Exception as error:  # Keras and HDF5 raise many types for a file that they refuse
        root: BaseException = error
        while cause := root.__cause__ or root.__context__:
            root = cause
        if isinstance(root, KqatError):
            raise KqatError(f"Cannot load '{path}': {root}") from error
        reason = str(root).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise KqatError(
            f"Cannot load '{path}': {reason}. If it is damaged, save or copy it again. {_REMEDY}"
        ) from error


def _import_keras_hub(path: Path) -> None:
    try:
        importlib.import_module("keras_hub")
    except ImportError as error:
        raise KqatError(
            f"'{path}' holds a model of keras-hub's, which does not import here: "
            f"{compat.reason_of(error)}. Install it with: pip install 'kqat[hub]'"
        ) from error


def _read_config(path: Path) -> Any:
    """The configuration in a `.keras` file, without the part that `compile` would use."""
    with open_archive(path) as archive:
        try:
            # The model is not compiled, so its loss and metrics may be anything.
            return {**json.loads(archive.read("config.json")), "compile_config": None}
        except _DAMAGE as error:
            raise KqatError(
                f"'{path}' is not a whole .keras file. Write one with model.save('NAME.keras')."
            ) from error


def _dictionaries(config: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a parsed JSON value, at any depth."""
    pending = [config]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _code_named_by(entry: dict[str, Any]) -> str | None:
    """The name of the untrusted code that one dict of a configuration would run, or None."""
    if "class_name" not in entry:
        return None
    kind, config, module = str(entry["class_name"]), entry.get("config"), entry.get("module")
    if kind in _CODE_CLASSES:
        return kind
    if kind == "TensorFlowOpLayer":
        op = str((config.get("node_def") or {}).get("op") if isinstance(config, dict) else config)
        return None if op in OPS else kind
    if kind == "function":
        is_stock = str(module).partition(".")[0] in ("keras", "tf_keras", "builtins")
        return None if is_stock and _is_stock_function(str(config)) else f"{module}.{config}"
    if module and (str(module).partition(".")[0] not in _PACKAGES or "applications" in str(module)):
        return f"{module}.{kind}"
    for name in (kind, str(entry.get("registered_name") or kind)):
        if not _CLASS_NAME.fullmatch(name):
            return name
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        name = str(config.get("function") if isinstance(config, dict) else config)
        function = functools.reduce(lambda up, part: getattr(up, part, None), name.split("."), tf)
        return None if getattr(function, "__module__", None) in _PURE_MODULES else f"tf.{name}"
    return None


def _is_stock_function(name: str) -> bool:
    """Whether `name` is one of Keras's activations, losses or metrics, and not a look-up helper."""
    homes = [home for k in compat.KERASES for home in (k.activations, k.losses, k.metrics)]
    is_function = any(hasattr(home, name) for home in homes)
    return is_function and name not in ("get", "serialize", "deserialize") and name[:1] != "_"
