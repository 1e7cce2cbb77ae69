"""Checking that a model can get a cache of keys and values, and describing its file.

`kqat.export` calls this for `context=`. `litert/decoding/` then writes the file.
"""

from numbers import Integral
from typing import Any

from kqat.analysis.language import find_language
from kqat.core import KqatError
from kqat.core.data import feeding
from kqat.core.targets import Target
from kqat.formats.deployed.content import Decoding
from kqat.layers import Replay


def decoding_for(replay: Replay, context: Any, target: Target) -> Decoding:
    """Describe the file of a language model, for texts of at most `context` tokens.

    Raises:
        KqatError: If `context` is not valid, or the model is no language model or not dynamic.
    """
    if not isinstance(context, Integral) or isinstance(context, bool) or context < 2:
        raise KqatError(f"context={context!r} is not valid. Give 2 or more tokens.")
    inputs, outputs = feeding.model_ports(replay.model)
    if (language := find_language(replay)) is None:
        raise KqatError(
            f"Model '{replay.model.name}' is no language model. For a context, it must take token "
            "ids and at most a padding mask, and score its whole vocabulary at each position. "
            f"Leave out context.{float_layers_hint(replay)}"
        )
    static = (x for x in replay.deployed_calls() if x.site.format and not x.site.only_observes)
    if (first := next(static, None)) or not target.has_dynamic:
        raise KqatError(
            (f"Layer '{first.origin}' is static" if first else f"target='{target.name}' is named")
            + ", and a cache needs dynamic layers. Quantize the model with target='cpu'."
        )
    length = inputs[0].shape[1] or int(context)
    if int(context) > length:
        raise KqatError(
            f"Layer '{inputs[0].layer_name}' takes {length} tokens, and context is {context}. Give "
            "a context within the model's positions."
        )
    ports = [(port.name, "int32" if port.is_float else port.dtype) for port in inputs]
    return Decoding(int(context), length, language, ports, outputs[0].name)


def float_layers_hint(replay: Replay) -> str:
    """What to add to a refusal of `context=`, since a float layer may hide what kqat looks for."""
    if not replay.float_layers:
        return ""
    return (
        f" Or the cause is a layer in float: {', '.join(replay.float_layers)}. Embeddings and "
        "attention must be quantized. Skip neither, and pass bits=(8, 8) if kqat chose to."
    )
