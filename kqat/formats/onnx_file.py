"""The bytes of an `.onnx` file, checked before anyone receives them."""

from kqat.core import compat
from kqat.formats.deployed.lowering import Form
from kqat.layers.replay import Replay


def onnx_bytes(replay: Replay, form: Form, target: str) -> bytes:
    # Imported here, as the package onnx is optional.
    from kqat.formats.onnx.graphs import check, written

    with compat.in_full_precision():
        model = written(replay, form, target).model
    check(model)
    return model.SerializeToString()
