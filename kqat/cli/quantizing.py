"""`kqat quantize`: from a float model's file to a checked one for a device."""

import importlib
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import kqat
from kqat.checking import is_onnx
from kqat.cli.arguments import given_settings
from kqat.cli.inputs import open_inputs
from kqat.cli.outcome import Outcome
from kqat.cli.outputs import check_outputs
from kqat.deployed.inspection import Inspection
from kqat.deployed.report import Report
from kqat.devices import DEVICES, MICRO, ONNX_RUNTIME, ONNX_SUFFIX
from kqat.errors import KqatError
from kqat.exporting import C_SUFFIXES
from kqat.files import atomic_path
from kqat.training.model_files import load_any_model

_USUAL_TARGETS = {ONNX_SUFFIX: ONNX_RUNTIME, **dict.fromkeys(C_SUFFIXES, MICRO)}
_ONE_CHECKED_IN, _FEWEST_CHECKED, _MOST_CHECKED = 5, 4, 128
_MOST_REFERENCE_MACS = 2**32  # for all the checked examples, as those kernels are slow


def quantize(args: Namespace) -> Outcome:
    _check_outputs(args)
    model = load_any_model(args.source)
    if kqat.is_quantized(model):
        raise KqatError(f"'{args.source}' is quantized already. Write its file with kqat export.")
    inputs = open_inputs(args.data, model, given_settings(args))
    if not inputs.count:
        raise KqatError(f"'{args.data}' holds no examples. Give a few hundred.")
    print(f"Data: {inputs.count:,} {inputs.description}", flush=True)
    order = np.random.default_rng(0).permutation(inputs.count)
    held_out = min(inputs.count // _ONE_CHECKED_IN, _MOST_CHECKED)
    held_out = held_out if held_out >= _FEWEST_CHECKED else 0
    checked = inputs.read(order[: held_out or None].tolist())

    options: dict[str, Any] = {"bits": tuple(args.bit_widths)} if args.bit_widths else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kqat.AccuracyWarning)  # the summary says that
        q = kqat.auto_quantize(
            model,
            inputs.data(order[held_out:]),
            target=args.device or _USUAL_TARGETS.get(args.out.suffix.lower()),
            max_bytes=args.max_bytes,
            steps=args.training_steps,
            verbose=True,
            **options,
        )
    if args.save:
        with atomic_path(args.save) as temporary:
            q.save(temporary)
    print("Checking the file", flush=True)
    facts, report = _export_and_check(q, model, checked, args)
    if args.html:
        report.to_html(args.html)
    data = {"ok": report.ok, "file": str(args.out), "held_out": held_out}
    data |= {"inspect": facts.to_dict(), "verify": report.to_dict()}
    return Outcome(_summary(args, facts, report, bool(held_out)), data, report.ok)


def _check_outputs(args: Namespace) -> None:
    """Before any work, and so that no input is overwritten."""
    if args.out.suffix.lower() not in (".tflite", *_USUAL_TARGETS):
        raise KqatError(f"--out '{args.out}' names no format. End it in .tflite, .onnx, .h or .cc.")
    if args.device and DEVICES[args.device].reads_onnx != is_onnx(args.out):
        wanted = ".tflite" if is_onnx(args.out) else ONNX_SUFFIX
        raise KqatError(f"--target {args.device} cannot read '{args.out}'. End --out in {wanted}.")
    if is_onnx(args.out):
        importlib.import_module("kqat.backends.onnx").require("onnxruntime")
    if args.save and args.save.suffix != ".keras":
        raise KqatError(f"--save '{args.save}' must end in .keras.")
    outputs = {"--out": args.out, "--save": args.save, "--html": args.html}
    check_outputs(outputs, [args.source, args.data])


def _export_and_check(
    q: Any, model: Any, checked: Any, args: Namespace
) -> tuple[Inspection, Report]:
    shapes = tf.nest.map_structure(lambda array: array.shape[1:], checked)
    is_open = any(None in x.shape[1:] for x in q.inputs)
    options: dict[str, Any] = {"input_shape": shapes} if is_open else {}
    options["streaming"] = args.streaming
    with tempfile.TemporaryDirectory() as folder:
        is_c = args.out.suffix.lower() in C_SUFFIXES
        path = Path(folder, "model.tflite") if is_c else args.out
        kqat.export(q, path, **options)
        facts = kqat.inspect(path)
        is_small = facts.macs * len(tf.nest.flatten(checked)[0]) <= _MOST_REFERENCE_MACS
        kernels = None if is_small or is_onnx(path) else ("xnnpack",)
        report = kqat.verify(q, path, checked, kernels=kernels, reference=model)
    if is_c:
        kqat.export(q, args.out, example=checked, **options)
        report.path = str(args.out)
    return facts, report


def _summary(args: Namespace, facts: Inspection, report: Report, is_held_out: bool) -> str:
    lines = ["", f"Wrote {args.out}: {facts.headline}", report.verdict, report.answers_verdict]
    if not is_held_out:
        lines.append("There were too few examples to hold any out, so that flatters the file.")
    if not report.answers.ok:
        ways = ["--max-bytes"] * bool(args.max_bytes) + ["--bits"] * bool(args.bit_widths)
        lines.append(f"Raise {' or '.join([*ways, '--steps'])}, and check the data's scale.")
    lines += [f"Wrote {path}" for path in (args.save, args.html) if path]
    return "\n".join(lines)
