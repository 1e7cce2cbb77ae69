"""Opening a `.keras` file that may come from anyone."""

import functools
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from kqat import compat
from kqat.errors import KqatError
from kqat.training.data.limits import open_archive

_REMEDY = (
    "The command runs no code from a file: load a model with Lambda or custom layers in Python, "
    "and call kqat there."
)
_DAMAGE = (KeyError, TypeError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)
_PACKAGES = ("keras", "tf_keras", "kqat", "tensorflow_model_optimization")
_CODE_CLASSES = (
    "Lambda",
    "__lambda__",
    "__typespec__",
    "ClassMethod",
    "TensorFlowOpLayer",
    "TFSMLayer",
)
# Where a class is expected, tf_keras also takes a function, such as one that downloads a file.
_CLASS_NAME = re.compile(r"(.*>)?(_?[A-Z]\w*|__[a-z_]+__)")
_PURE_MODULES = frozenset(
    f"tensorflow.python.ops.{name}"
    for name in """array_ops array_ops_stack clip_ops gen_array_ops gen_image_ops gen_math_ops
    gen_nn_ops image_ops_impl linalg_ops manip_ops math_ops nn_impl nn_ops sort_ops
    special_math_ops tensor_getitem_override tensor_math_operator_overrides""".split()  # noqa: SIM905
) | {"tensorflow.python.framework.tensor_conversion"}


def load_model(path: str | Path) -> Any:
    """Open a `.keras` file of either Keras, within the size limit and in safe mode."""
    if Path(path).suffix != ".keras":
        raise KqatError(f"'{path}' is not a .keras file. Write one with model.save('NAME.keras').")
    # tf_keras's safe mode refuses only bytecode: it imports and calls whatever a file names.
    for entry in _dictionaries(_read_config(Path(path))):
        if code := _code_named_by(entry):
            raise KqatError(f"Cannot load '{path}', which uses '{code}'. {_REMEDY}")
    try:
        return compat.load_model(path)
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


def _read_config(path: Path) -> Any:
    with open_archive(path) as archive:
        try:
            # The model is not compiled, so its loss and metrics may be anything.
            return {**json.loads(archive.read("config.json")), "compile_config": None}
        except _DAMAGE as error:
            raise KqatError(
                f"'{path}' is not a whole .keras file. Write one with model.save('NAME.keras')."
            ) from error


def _dictionaries(config: Any) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _code_named_by(entry: dict[str, Any]) -> str | None:
    """What this part of a configuration would run that is neither Keras's nor kqat's, if any."""
    if "class_name" not in entry:
        return None
    kind, config, module = str(entry["class_name"]), entry.get("config"), entry.get("module")
    if kind in _CODE_CLASSES:
        return kind
    if kind == "function":
        is_stock = str(module).partition(".")[0] in ("keras", "tf_keras", "builtins")
        return None if is_stock and _is_formula(str(config)) else f"{module}.{config}"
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


def _is_formula(name: str) -> bool:
    homes = [home for k in compat.KERASES for home in (k.activations, k.losses, k.metrics)]
    is_function = any(hasattr(home, name) for home in homes)
    return is_function and name not in ("get", "serialize", "deserialize") and name[:1] != "_"
