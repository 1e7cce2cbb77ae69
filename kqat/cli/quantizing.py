"""`kqat quantize`: from a float model's file to a checked one for a device."""

import importlib
import shutil
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import tensorflow as tf

import kqat
from kqat.api.export import C_SUFFIXES
from kqat.api.verify import is_onnx
from kqat.cli.arguments import given_settings
from kqat.cli.inputs import Inputs, open_inputs, random_rows, sample_of
from kqat.cli.outcome import Outcome
from kqat.cli.outputs import check_outputs
from kqat.cli.plausibility import check_plausible
from kqat.core.errors import KqatError
from kqat.core.files import atomic_path
from kqat.core.targets import DEVICES, MICRO, ONNX_RUNTIME, ONNX_SUFFIX
from kqat.formats.deployed.inspection import Inspection
from kqat.formats.deployed.report import Report
from kqat.training.model_files import load_any_model
from kqat.training.record import find_record

_USUAL_TARGETS = {ONNX_SUFFIX: ONNX_RUNTIME, **dict.fromkeys(C_SUFFIXES, MICRO)}
_MOST_CHECKED = 128
_MOST_REFERENCE_MACS = 2**32  # for all the checked examples, as those kernels are slow


def quantize(args: Namespace) -> Outcome:
    _check_outputs(args)
    model = load_any_model(args.source)
    if kqat.is_quantized(model):
        raise KqatError(f"'{args.source}' is quantized already. Write its file with kqat export.")
    inputs = open_inputs(args.data, model, given_settings(args), find_record(args.source))
    print(f"Data: {inputs.count:,} {inputs.description}", flush=True)
    if not args.trust_data:
        check_plausible(model, sample_of(inputs.read, inputs.count), inputs.takes_flags)

    q, loss = _searched(model, inputs, args)
    if args.save:
        with atomic_path(args.save) as temporary:
            q.save(temporary)
    print("Checking the file", flush=True)
    checked = inputs.read(random_rows(inputs.count, _MOST_CHECKED))
    facts, report = _export_and_check(q, model, checked, args)
    if args.html:
        report.to_html(args.html)
    ok = report.ok and loss is None
    data = {"ok": ok, "file": str(args.out), "inspect": facts.to_dict(), "verify": report.to_dict()}
    return Outcome(_summary(args, facts, report, loss), data, ok)


def _searched(model: Any, inputs: Inputs, args: Namespace) -> tuple[Any, str | None]:
    """The quantized model, and what the search says of its answers if they are lost.

    The search sees all the examples, as any that were held out might be the only rare events.
    """
    options: dict[str, Any] = {"bits": tuple(args.bit_widths)} if args.bit_widths else {}
    losses, show = [], warnings.showwarning

    def show_or_keep(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, kqat.AccuracyWarning):
            losses.append(str(message))
        else:
            show(message, category, *place, **more)

    with warnings.catch_warnings(action="always", category=kqat.AccuracyWarning):
        warnings.showwarning = show_or_keep
        q = kqat.auto_quantize(
            model,
            inputs.whole(),
            target=args.device or _USUAL_TARGETS.get(args.out.suffix.lower()),
            max_bytes=args.max_bytes,
            streaming=args.streaming,
            steps=args.training_steps,
            verbose=True,
            **options,
        )
    return q, next(iter(losses), None)


def _check_outputs(args: Namespace) -> None:
    """Before any work, and so that no input is overwritten."""
    if args.out.suffix.lower() not in (".tflite", *_USUAL_TARGETS):
        raise KqatError(f"--out '{args.out}' names no format. End it in .tflite, .onnx, .h or .cc.")
    if args.device and DEVICES[args.device].reads_onnx != is_onnx(args.out):
        wanted = ".tflite" if is_onnx(args.out) else ONNX_SUFFIX
        raise KqatError(f"--target {args.device} cannot read '{args.out}'. End --out in {wanted}.")
    if is_onnx(args.out):
        importlib.import_module("kqat.formats.onnx").require("onnxruntime")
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
        path = Path(folder, "model.tflite" if is_c else args.out.name)
        kqat.export(q, path, **options)
        facts = kqat.inspect(path)
        if args.max_bytes and facts.bytes > args.max_bytes:
            raise KqatError(
                f"The file would take {facts.bytes:,} bytes, and --max-bytes allows "
                f"{args.max_bytes:,}. Raise that, or use a smaller model."
            )
        is_small = facts.macs * len(tf.nest.flatten(checked)[0]) <= _MOST_REFERENCE_MACS
        kernels = None if is_small or is_onnx(path) else ("xnnpack",)
        report = kqat.verify(q, path, checked, kernels=kernels, reference=model)
        if is_c:
            kqat.export(q, args.out, example=checked, **options)
        else:
            with atomic_path(args.out) as temporary:
                shutil.copyfile(path, temporary)
    report.path = str(args.out)
    return facts, report


def _summary(args: Namespace, facts: Inspection, report: Report, loss: str | None) -> str:
    # The search also checks the rare examples, which those for the report may lack.
    verdicts = (
        [f"FAILED: {loss}"] if loss and report.ok else [report.verdict, report.answers_verdict]
    )
    lines = ["", f"Wrote {args.out}: {facts.headline}", *verdicts]
    if loss or not report.answers.ok:
        ways = ["--max-bytes"] * bool(args.max_bytes) + ["--bits"] * bool(args.bit_widths)
        lines.append(f"Raise {' or '.join([*ways, '--steps'])}, and check the data's scale.")
    lines += [f"Wrote {path}" for path in (args.save, args.html) if path]
    return "\n".join(lines)
