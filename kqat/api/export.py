"""The public call `export`.

It checks the arguments, has the format's writer in `kqat.formats` or `kqat.export_tflite` produce
the bytes, and puts the file in place in one step.
"""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from kqat.convert.tasks import token_shapes, tokenized
from kqat.core import KqatError, PathLike, atomic_path, compat, expanded
from kqat.core.data import feeding
from kqat.core.tables import printable
from kqat.core.targets import CPU, LITERT, ONNX_RUNTIME, ONNX_SUFFIX, TARGETS, Target, find_target
from kqat.export_tflite import C_SUFFIXES, build_file, build_for_c, checked_bytes
from kqat.formats.backends import onnx_bytes
from kqat.formats.deployed.decoding import decoding_for
from kqat.formats.deployed.detection import anchors, is_detector
from kqat.formats.deployed.lowering import ExportSpec, default_io_dtype
from kqat.formats.graphdef import pb_bytes
from kqat.layers import Replay
from kqat.search.costs import time_over_float

SUFFIXES = (".tflite", ONNX_SUFFIX, ".pb", *C_SUFFIXES)
IO_DTYPES = ("int8", "uint8", "float32")


def export(
    q: compat.Model,
    path: PathLike,
    *,
    input_shape: Any = None,
    batch_size: int | None = 1,
    io_dtype: Any = None,
    target: str | None = None,
    example: Any = None,
    streaming: bool = False,
    context: int | None = None,
) -> None:
    """Write a quantized model to a file, in the format that the suffix names. No data is needed.

    Args:
        q: A quantized model that has been calibrated or trained, so that its ranges are set.
        path: Ends in `.tflite`, `.onnx`, `.pb` (a frozen GraphDef), or `.h` or `.cc` (a C array).
        input_shape: Sizes for a model that leaves them open, without the batch axis. Give a list or
            a dict of shapes for several inputs. A None leaves that size open in the file, for
            LiteRT or an ONNX runtime. A model with a tokenizer needs none.
        batch_size: The number of examples that the file takes at once. None allows any number.
        io_dtype: "int8", "uint8" or "float32": the type of the real-valued inputs and outputs. The
            default is "int8". It is "float32" for a `.pb` file, a CPU and TensorRT. It is also
            "float32" for a model that does not round an input or an output, as when its first or
            last layer is skipped.
        target: Where the file will run. kqat stores the weights in forms that run there, and
            refuses a model that will not run. TFLite has "litert", "micro", "micro-compressed",
            "ethos-u" and "edgetpu". ONNX has "onnxruntime", "onnxruntime-vnni" and "tensorrt". Both
            have "cpu", the one target that runs dynamic layers. The default is the target that `q`
            was made for, or else the first in the format's list. A C array must run on TFLite
            Micro, unless this says "litert" or "cpu".
        example: For a C file, the input of its self-test, in any form that `model.predict` takes.
            Only the first example is used. The default is noise.
        streaming: Write a file that takes a frame at each call, or a few if the model has strides.
            Its states are further inputs and outputs. Axis 1 of the model's input must be time.
        context: For a causal language model that was quantized for "cpu", the most tokens that a
            text may have. The `.tflite` file then takes a prompt at once and a token at a time
            after that, with a cache of keys and values.

    Raises:
        KqatError: If an argument is not valid, or a layer cannot be written in this format or for
            this target. An earlier file at `path` is then left as it was.
    """
    replay, suffix = Replay(q), Path(path).suffix.lower()
    named = find_target(target)
    if suffix not in SUFFIXES:
        raise KqatError(
            f"Cannot tell a format from the name '{path}'. End it in one of {', '.join(SUFFIXES)}; "
            "q.save() writes .keras files."
        )
    chosen = _choose_target(replay, named, suffix)
    device = chosen or TARGETS[ONNX_RUNTIME if suffix == ONNX_SUFFIX else LITERT]
    _check_dynamic(replay, device, suffix, target)
    if io_dtype is None:
        io_dtype = "float32" if suffix == ".pb" else default_io_dtype(replay, device)
    elif isinstance(io_dtype, (type, np.dtype)):
        io_dtype = np.dtype(io_dtype).name
    else:
        io_dtype = getattr(io_dtype, "name", io_dtype)  # a tf.DType, or a string
    if io_dtype not in IO_DTYPES:
        raise KqatError(f"io_dtype={io_dtype!r} is not valid. Choose from {', '.join(IO_DTYPES)}.")
    if example is not None and suffix not in C_SUFFIXES:
        raise KqatError("Only a .h or .cc file has a self-test. Leave out example.")
    if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
        raise KqatError(f"batch_size={batch_size!r} is not valid. Give 1 or more, or None.")
    if suffix == ".pb" and (target is not None or io_dtype == "uint8"):
        raise KqatError(
            "A .pb file takes and gives floats, and runs in TensorFlow. Leave out target and "
            "io_dtype, or export to .tflite."
        )
    if device.is_symmetric and io_dtype != "float32":
        raise KqatError(f"A file for {device.name} takes and gives floats. Leave out io_dtype.")
    _check_streaming(replay, streaming, suffix, batch_size)
    inputs = feeding.model_ports(q)[0]
    if input_shape is None and context is None:
        input_shape = token_shapes(q)
    example = tokenized(q, example)
    shapes: list[Any] = feeding.shapes_for(input_shape, inputs)
    decoding = None
    if context is not None:
        if suffix != ".tflite" or streaming or batch_size != 1 or input_shape is not None:
            raise KqatError(
                "A file with a context is a .tflite file for one text. Export to .tflite, and "
                "leave out streaming, batch_size and input_shape."
            )
        decoding = decoding_for(replay, context, device)
    for port, shape in zip(inputs, shapes, strict=True):
        is_open = None in shape[1:] if streaming else None in shape and input_shape is None
        if is_open and suffix != ".pb" and not decoding:
            hint = "" if streaming else " A None in it leaves that size open in the file."
            raise KqatError(
                f"Input '{port.name}' has the open shape {shape}, and the file needs sizes. "
                f"Pass input_shape, without the batch axis.{hint}"
            )
    replay.check_deployable()
    is_for_litert = suffix == ".tflite" and device.name in (LITERT, CPU)
    is_for_litert |= suffix in C_SUFFIXES and target in (LITERT, CPU)
    decodes_boxes = is_detector(q) and is_for_litert
    form = ExportSpec(shapes, batch_size, io_dtype, streaming, decoding, decodes_boxes)

    with atomic_path(path) as temporary:
        if suffix == ".pb":
            content = pb_bytes(replay, shapes, batch_size)
        elif suffix == ONNX_SUFFIX:
            content = onnx_bytes(replay, form, device)
        elif suffix in C_SUFFIXES:
            built = build_for_c(replay, form, chosen, for_litert=target in (LITERT, CPU))
            content = checked_bytes(built, Path(path), example)
        else:
            content = checked_bytes(build_file(replay, form, device), Path(path))
        temporary.write_bytes(content)
    if is_detector(q) and not decodes_boxes:
        _give_anchors(q, shapes[0], expanded(path))
    if suffix == ".tflite" and chosen is None and not (streaming or form.has_open_sizes):
        _say_if_slower_than_float(replay, shapes, path)


def _give_anchors(q: compat.Model, shape: Sequence[Any], path: Path) -> None:
    """Say that a detector's file ends before the decoding, and write its anchors beside it."""
    where = "q.anchor_generator gives the anchors for each size"
    if None not in shape:
        with atomic_path(beside := path.with_suffix(".anchors.npy")) as temporary:
            np.save(temporary, anchors(q, shape))
        where = f"The anchors are in '{beside}', as {q.anchor_generator.bounding_box_format}"
    print(
        printable(
            f"kqat: only LiteRT decodes a detector's boxes, so '{path}' gives an offset and class "
            f"scores for each anchor. {where}."
        ),
        flush=True,
    )


def _say_if_slower_than_float(replay: Replay, shapes: Sequence[Any], path: PathLike) -> None:
    """Point to the target for a CPU, if a default file has many slow 16-bit operators."""
    if all(call.site.format.bits <= 8 for call in replay.calls if call.site.format):
        return
    ports = replay.input_ports
    example = feeding.random_batch(ports, shapes, ports[0].shape[0] or 1)
    if time_over_float(TARGETS[LITERT].costs, replay, example) > 1:
        print(
            f"kqat: '{printable(str(path))}' is integer-only, and on a phone's or a server's CPU "
            "it is likely to be slower than the float model. There, quantize with target='cpu'.",
            flush=True,
        )


def _choose_target(replay: Replay, target: Target | None, suffix: str) -> Target | None:
    """Return the target that was given, or else the model's own if that reads this format.

    None stands for the format's default.
    """
    device = target or find_target(replay.target)
    if device is None or suffix == ".pb":
        return None
    if device.reads(suffix):
        return device
    wanted = ONNX_SUFFIX if device.reads_onnx else ".tflite"
    if target is not None:
        raise KqatError(
            f"{device.title} reads no {suffix} file. Export to {wanted}, or leave out target."
        )
    if device.is_symmetric:
        raise KqatError(
            f"The model has the grids of {device.title}, which TFLite's kernels lack. Export to "
            f"{wanted}, or quantize it again without that target."
        )
    return None


def _check_dynamic(replay: Replay, device: Target, suffix: str, named: str | None) -> None:
    """Refuse dynamic layers in a file for an integer-only target."""
    first = next((call for call in replay.deployed_calls() if call.site.is_float), None)
    is_for_micro = suffix in C_SUFFIXES and named is None
    if first and suffix != ".pb" and (is_for_micro or not device.has_dynamic):
        where = "TFLite Micro, which reads a C file," if is_for_micro else f"target='{device.name}'"
        raise KqatError(
            f"Layer '{first.origin}' is dynamic, so its results are floats, but {where} is "
            "integer-only. Export with target='cpu', or quantize the model again for this target."
        )


def _check_streaming(replay: Replay, streaming: bool, suffix: str, batch_size: int | None) -> None:
    """Refuse `streaming` where it cannot work, and require it for a stateful model."""
    if not isinstance(streaming, bool):
        raise KqatError(f"streaming={streaming!r} is not valid. Give True or False.")
    if streaming and (suffix == ".pb" or batch_size != 1):
        raise KqatError(
            "A streaming file is for one stream. Export to .tflite, .onnx, .h or .cc, and "
            "leave out batch_size."
        )
    if replay.stateful_layers and not streaming:
        raise KqatError(
            f"Layer '{replay.stateful_layers[0].name}' is stateful, so the file must take and give "
            "its states. Export to .tflite, .onnx, .h or .cc with streaming=True."
        )
