"""The flags of every command.

The flags of a training run are generated from the fields of `Settings`. The other commands borrow
those that describe images. Nothing here imports TensorFlow, so `--help` is quick.
"""

import argparse
import dataclasses
import os
import re
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn, get_args

from kqat.cli.recipes import RECIPES
from kqat.core import expanded
from kqat.core.targets import TARGETS
from kqat.training.settings import SAMPLE, Settings, flag

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "kib": 2**10, "mib": 2**20}
_METAVARS = {int: "N", float: "X"}
# The argparse options of a flag that takes one value for weights and one for activations.
_PAIR: dict[str, Any] = {"nargs": 2, "metavar": ("WEIGHTS", "ACTIVATIONS")}
_PIXEL_SETTINGS = ("image_size", "white", "mean", "std")
_DATA_SETTINGS = ("dataset", "data_dir", "split", *_PIXEL_SETTINGS)
_RUN_HELP = "the run.json that gives the data and its preprocessing (the one beside the model)"


class _Parser(argparse.ArgumentParser):
    """A parser that reports a bad argument in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kqat: error: {message}. See '{self.prog} --help'.\n")


def make_parser() -> argparse.ArgumentParser:
    """The parser of the whole command line. It stores the command's name as `command`."""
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
    """The fields of `Settings` that the user gave as flags, by name.

    Paths are made absolute, so that `run.json` stays valid from any working folder. A value that
    is no existing path, such as the name of a network, stays as it is.
    """
    names = (field.name for field in dataclasses.fields(Settings))
    given = {name: getattr(args, name) for name in names if hasattr(args, name)}
    for name in given.keys() & {"dataset", "data_dir", "model", "weights"}:
        given[name] = os.path.expanduser(given[name])
    if given.get("dataset", SAMPLE) != SAMPLE and Path(given["dataset"]).exists():
        given["dataset"] = str(Path(given["dataset"]).resolve())
    for name in ("model", "weights"):
        if name in given and Path(given[name]).is_file():
            given[name] = str(Path(given[name]).absolute())
    if "data_dir" in given and "://" not in given["data_dir"]:
        given["data_dir"] = str(Path(given["data_dir"]).resolve())
    return given


def recipe_settings(name: str) -> dict[str, Any]:
    """The fields of `Settings` that a recipe sets, by name."""
    parser = _Parser()
    _add_settings(parser)
    return vars(parser.parse_args(RECIPES[name].split()))


def _quantize(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kqat quantize MODEL DATA --out FILE [options]"
    add = parser.add_argument
    _add_path(parser, "source", "a .keras or .h5 file, or a Keras SavedModel", metavar="MODEL")
    _add_path(
        parser, "data", "an .npy, .npz, .csv or .txt file, or a folder of images", metavar="DATA"
    )
    _add_path(parser, "--out", "a .tflite, .onnx, .h or .cc file", required=True)
    add("--target", choices=TARGETS, help="choose only what runs there")
    add("--max-bytes", type=size, metavar="SIZE", help="the model's limit, such as 65000 or 65kB")
    # These two have a `dest`, so that `given_settings` does not take them for `kqat train`'s.
    steps_help = "steps of training toward the float model (0)"
    add("--steps", dest="training_steps", type=count, default=0, metavar="N", help=steps_help)
    _add_path(parser, "--checkpoints", "save the training there, and resume it", metavar="DIR")
    add("--bits", dest="bit_widths", type=int, help="fix the widths", **_PAIR)
    add("--streaming", action="store_true", help="one frame a call, with states")
    add("--context", type=positive, metavar="N", help="a language model's cache, for N tokens")
    add("--trust-data", action="store_true", help="take data that the model's statistics oppose")
    _add_path(parser, "--html", "also write a report page")
    _add_path(parser, "--save", "also save the quantized model as .keras")
    _add_label(parser)
    _add_settings(parser, _PIXEL_SETTINGS)


def _train(parser: argparse.ArgumentParser) -> None:
    parser.usage = "kqat train --out DIR [options]"
    _add_path(parser, "--out", "the run's folder", required=True, metavar="DIR")
    parser.add_argument("--recipe", choices=RECIPES, help="named settings, which flags override")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--resume", action="store_true", help="go on from DIR's last checkpoint")
    start.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    _add_settings(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    _add_path(parser, "file", "a .keras, .tflite or .onnx file")
    parser.add_argument(
        "--kernels",
        choices=("xnnpack", "onnxruntime", "reference"),
        help="the runtime's kernels (xnnpack, or onnxruntime for an .onnx file)",
    )
    _add_path(parser, "--run", _RUN_HELP)
    _add_label(parser)
    _add_settings(parser, (*_DATA_SETTINGS, "eval_examples"))


def _export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_path(parser, "source", "a quantized .keras file", metavar="model")
    _add_path(parser, "file", "the file to write; its suffix chooses the format")
    add("--input-shape", type=free_size, nargs="+", metavar="N|free", help="without the batch axis")
    add("--batch-size", type=free_size, default=1, metavar="N|free", help="the file's batch (1)")
    dtype_help = "type of the inputs and outputs (int8, unless the model needs floats there)"
    add("--io-dtype", choices=("int8", "uint8", "float32"), help=dtype_help)
    add("--target", choices=TARGETS, help="check that it runs there")
    add("--streaming", action="store_true", help="one frame a call, with states")
    add("--context", type=positive, metavar="N", help="a language model's cache, for N tokens")


def _verify(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_path(parser, "source", "a quantized .keras file", metavar="model")
    _add_path(parser, "file", "the .tflite or .onnx file that was exported from it")
    _add_path(
        parser, "--inputs", "an .npy, .npz, .csv or .txt file of inputs, in place of a data set"
    )
    add("--examples", type=positive, default=64, metavar="N", help="how many to run (64)")
    _add_path(parser, "--html", "also write a report page")
    _add_path(parser, "--run", _RUN_HELP)
    _add_label(parser)
    _add_settings(parser, _DATA_SETTINGS)


def _inspect(parser: argparse.ArgumentParser) -> None:
    _add_path(parser, "file", "a .tflite or .onnx file")


def _add_label(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--label", metavar="NAME", help="a .csv file's column of labels (label)")


def _add_path(parser: argparse.ArgumentParser, name: str, help: str, **options: Any) -> None:
    """Add an argument that names a file or a folder, in which `~` is the home folder."""
    options.setdefault("metavar", "FILE" if name.startswith("--") else None)
    parser.add_argument(name, type=expanded, help=help, **options)


def _add_settings(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Add a flag for each field of `Settings`, or for those named in `only`.

    The help shows a default only for the full set, as other commands take theirs from a run.
    """
    for field in dataclasses.fields(Settings):
        if section := field.metadata["section"]:
            group = parser.add_argument_group(section)  # `--help` leaves out an empty one
        if only is not None and field.name not in only:
            continue
        values = field.default if isinstance(field.default, tuple) else (field.default,)
        shown = " ".join(str(value).lower() for value in values if value is not None)
        group.add_argument(
            flag(field.name),
            default=argparse.SUPPRESS,  # so that a flag can be told from a default
            help=field.metadata["help"] + (f" ({shown})" if shown and only is None else ""),
            **_options_for(field.type) | field.metadata["argparse"],
        )


def _options_for(annotation: Any) -> dict[str, Any]:
    """The options of `add_argument` that parse a type such as `int | None` or `tuple[int, int]`."""
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    kind, *rest = get_args(annotation) or (annotation,)
    if rest == [NoneType]:
        return _options_for(kind)
    options = {"type": boolean if kind is bool else kind, "metavar": _METAVARS.get(kind)}
    if rest:
        options |= {"nargs": "+"} if rest == [...] else _PAIR
    return options


# The functions below convert a flag's text. argparse quotes their names in its errors, as in
# "invalid size value".


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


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


def free_size(text: str) -> int | None:
    return None if text == "free" else positive(text)
