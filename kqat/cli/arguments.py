"""The commands' flags. Those of a training run come from the table in `Settings`."""

import argparse
import dataclasses
import re
from collections.abc import Collection
from importlib.metadata import version
from typing import Any, NoReturn

from kqat.core.files import expanded
from kqat.core.targets import DEVICES
from kqat.training.recipes import RECIPES
from kqat.training.settings import Settings, flag

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "kib": 2**10, "mib": 2**20}
_IMAGE_SETTINGS = ("dataset", "data_dir", "split", "image_size", "white", "mean", "std")


class _Parser(argparse.ArgumentParser):
    """Reports a bad argument in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kqat: error: {message}. See '{self.prog} --help'.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kqat", description="Train Keras models for int8, and export them.")
    parser.add_argument("--version", action="version", version=f"kqat {version('kqat')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("quantize", "turn a float model into the best integer file that fits", _quantize),
        ("train", "train an image classifier with quantization, and export it", _train),
        ("evaluate", "measure the accuracy of a .keras, .tflite or .onnx file", _evaluate),
        ("export", "write a quantized .keras model as .tflite, .onnx, .pb, .h or .cc", _export),
        ("verify", "check a .tflite or .onnx file against its model, layer by layer", _verify),
        ("inspect", "show the operators, types, size and latency of a file", _inspect),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the results as JSON")
        command.add_argument("--verbose", action="store_true", help="show TensorFlow's own logs")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags."""
    names = (field.name for field in dataclasses.fields(Settings))
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def _quantize(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kqat quantize MODEL DATA --out FILE [options]"
    add = parser.add_argument
    add(
        "source", type=expanded, metavar="MODEL", help="a .keras or .h5 file, or a Keras SavedModel"
    )
    add("data", type=expanded, metavar="DATA", help="an .npy or .npz file, or a folder of images")
    add(
        "--out",
        required=True,
        type=expanded,
        metavar="FILE",
        help="a .tflite, .onnx, .h or .cc file",
    )
    add("--target", dest="device", choices=DEVICES, help="choose only what runs there")
    add("--max-bytes", type=size, metavar="SIZE", help="the model's limit, such as 65000 or 65kB")
    add(
        "--steps",
        dest="training_steps",
        type=count,
        default=0,
        metavar="N",
        help="steps of training toward the float model (0)",
    )
    add(
        "--bits",
        dest="bit_widths",
        type=int,
        nargs=2,
        metavar=("WEIGHTS", "ACTIVATIONS"),
        help="fix the widths",
    )
    add("--streaming", action="store_true", help="one frame a call, with states")
    add("--trust-data", action="store_true", help="take data that the model's statistics oppose")
    add("--html", type=expanded, metavar="FILE", help="also write a report page")
    add("--save", type=expanded, metavar="FILE", help="also save the quantized model as .keras")
    _add_settings(parser, ("image_size", "white", "mean", "std"))


def _train(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kqat train --out DIR [options]"
    parser.add_argument(
        "--out", required=True, type=expanded, metavar="DIR", help="the run's folder"
    )
    parser.add_argument("--recipe", choices=RECIPES, help="named settings, which flags override")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--resume", action="store_true", help="go on from DIR's last checkpoint")
    start.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    _add_settings(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=expanded, help="a .keras, .tflite or .onnx file")
    _add_kernels(parser)
    _add_run(parser)
    _add_settings(parser, (*_IMAGE_SETTINGS, "eval_examples"))


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=expanded, metavar="model", help="a quantized .keras file")
    parser.add_argument(
        "file", type=expanded, help="the file to write; its suffix chooses the format"
    )
    parser.add_argument(
        "--input-shape", type=int, nargs="+", metavar="N", help="without the batch axis"
    )
    parser.add_argument(
        "--batch-size", type=batch_size, default=1, metavar="N|free", help="the file's batch (1)"
    )
    parser.add_argument(
        "--io-dtype",
        choices=("int8", "uint8", "float32"),
        help="type of the inputs and outputs (int8, unless the model needs floats there)",
    )
    parser.add_argument("--target", choices=DEVICES, help="check that it runs there")
    parser.add_argument("--streaming", action="store_true", help="one frame a call, with states")


def _verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=expanded, metavar="model", help="a quantized .keras file")
    parser.add_argument(
        "file", type=expanded, help="the .tflite or .onnx file that was exported from it"
    )
    parser.add_argument(
        "--inputs",
        type=expanded,
        metavar="FILE",
        help="an .npy or .npz file of ready model inputs, in place of a data set",
    )
    parser.add_argument(
        "--examples", type=positive, default=64, metavar="N", help="how many to run (64)"
    )
    parser.add_argument("--html", type=expanded, metavar="FILE", help="also write a report page")
    _add_run(parser)
    _add_settings(parser, _IMAGE_SETTINGS)


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=expanded, help="a .tflite or .onnx file")


def _add_kernels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels",
        choices=("xnnpack", "onnxruntime", "reference"),
        help="the runtime's kernels (xnnpack, or onnxruntime for an .onnx file)",
    )


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run",
        type=expanded,
        metavar="FILE",
        help="the run.json that gives the data and its preprocessing (the one beside the model)",
    )


def _add_settings(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    groups: dict[str, Any] = {}
    for field in dataclasses.fields(Settings):
        if only is not None and field.name not in only:
            continue
        facts, options = field.metadata, dict(field.metadata["argparse"])
        if isinstance(field.default, bool):
            options["action"] = argparse.BooleanOptionalAction
        elif options.get("type") in (int, float):
            options.setdefault("metavar", "N" if options["type"] is int else "X")
        values = field.default if isinstance(field.default, tuple) else (field.default,)
        shown = " ".join(str(value).lower() for value in values if value is not None)
        if facts["group"] not in groups:
            groups[facts["group"]] = parser.add_argument_group(facts["group"])
        groups[facts["group"]].add_argument(
            flag(field.name),
            default=argparse.SUPPRESS,  # so that a flag can be told from a default
            help=facts["help"] + (f" ({shown})" if shown and only is None else ""),
            **options,
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def count(text: str) -> int:
    return 0 if int(text) == 0 else positive(text)


def size(text: str) -> int:
    """A number of bytes, with or without a unit."""
    match = re.fullmatch(r"([\d_.]+) ?([a-z]*)", text.lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError(text)
    return positive(str(round(float(match[1]) * _UNITS[match[2]])))


def batch_size(text: str) -> int | None:
    return None if text == "free" else positive(text)
