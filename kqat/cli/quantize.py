"""`kqat quantize`: from a float model's file to a verified file for a device.

The command opens the model and the data, checks the data's scale, and calls `kqat.auto_quantize`.
It then exports the result, and compares the file with both the quantized and the float model.
"""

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
from kqat.cli import arguments, scale_check, unlabelled_data
from kqat.cli.outputs import Outcome, check_outputs
from kqat.convert.tasks import as_predicted
from kqat.core import KqatError, atomic_path
from kqat.core.targets import CPU, MICRO, ONNX_RUNTIME, ONNX_SUFFIX, TARGETS
from kqat.formats.backends import is_onnx
from kqat.formats.deployed.inspection import Inspection
from kqat.formats.verification.report import Report
from kqat.training.model_files import load_any_model
from kqat.training.record import find_record

_USUAL_TARGETS = {ONNX_SUFFIX: ONNX_RUNTIME, **dict.fromkeys(C_SUFFIXES, MICRO)}
_MOST_CHECKED = 128  # examples that the file is verified on
_MOST_TOKENS = 1024  # for a language model, over all of those
# LiteRT's reference kernels are slow. They are left out above this many multiply-accumulates, over
# all the checked examples.
_MOST_REFERENCE_MACS = 2**32


def quantize(args: Namespace) -> Outcome:
    """Quantize a saved float model. The outcome is not ok if the file loses the model's answers."""
    _check_outputs(args)
    model = load_any_model(args.source)
    if kqat.is_quantized(model):
        raise KqatError(f"'{args.source}' is quantized already. Write its file with kqat export.")
    flags, record = arguments.given_settings(args), find_record(args.source)
    network = as_predicted(model)
    inputs = unlabelled_data.open_inputs(args.data, network, flags, record, args.label)
    print(f"Data: {inputs.count:,} {inputs.description}", flush=True)
    if not args.trust_data:
        sample = unlabelled_data.sample_of(inputs.read, inputs.count)
        scale_check.check_scale(network, sample, inputs.takes_flags)

    q, warning = _search(model, inputs.whole(), args)
    if args.save:
        with atomic_path(args.save) as temporary:
            q.save(temporary)
    print("Checking the file", flush=True)
    checked = inputs.read(unlabelled_data.random_rows(inputs.count, _MOST_CHECKED))
    inspection, report = _export_and_check(q, model, checked, args)
    if args.html:
        report.to_html(args.html)
    ok = report.ok and warning is None
    data = {"ok": ok, "file": str(args.out), "inspect": inspection.to_dict()}
    data["verify"] = report.to_dict()
    return Outcome(_summary(args, inspection, report, warning), data, ok)


def _search(model: Any, data: Any, args: Namespace) -> tuple[Any, str | None]:
    """Call `kqat.auto_quantize`, and return its model and the text of its AccuracyWarning, if any.

    The search sees all the examples, as any that were held out might be the only rare events.
    """
    options: dict[str, Any] = {"bits": tuple(args.bit_widths)} if args.bit_widths else {}
    accuracy_warnings, show = [], warnings.showwarning

    def show_or_keep(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, kqat.AccuracyWarning):
            accuracy_warnings.append(str(message))
        else:
            show(message, category, *place, **more)

    with warnings.catch_warnings(action="always", category=kqat.AccuracyWarning):
        warnings.showwarning = show_or_keep
        q = kqat.auto_quantize(
            model,
            data,
            target=args.target or _USUAL_TARGETS.get(args.out.suffix.lower()),
            max_bytes=args.max_bytes,
            streaming=args.streaming,
            context=args.context,
            checkpoints=args.checkpoints,
            steps=args.training_steps,
            verbose=True,
            **options,
        )
    return q, next(iter(accuracy_warnings), None)


def _check_outputs(args: Namespace) -> None:
    """Refuse `--out`, `--save` and `--html` now, if writing them would fail or lose an input."""
    if args.out.suffix.lower() not in (".tflite", *_USUAL_TARGETS):
        raise KqatError(f"--out '{args.out}' names no format. End it in .tflite, .onnx, .h or .cc.")
    if args.target and not TARGETS[args.target].reads(args.out.suffix.lower()):
        wanted = ".tflite" if is_onnx(args.out) else ONNX_SUFFIX
        raise KqatError(f"--target {args.target} cannot read '{args.out}'. End --out in {wanted}.")
    if args.context and (args.out.suffix.lower() != ".tflite" or args.streaming):
        raise KqatError("--context is for a .tflite file. End --out in that, with no --streaming.")
    if is_onnx(args.out):
        importlib.import_module("kqat.formats.onnx").require("onnxruntime")
    if args.save and args.save.suffix != ".keras":
        raise KqatError(f"--save '{args.save}' must end in .keras.")
    outputs = {"--out": args.out, "--save": args.save, "--html": args.html}
    check_outputs(outputs, [args.source, args.data])


def _export_and_check(
    q: Any, model: Any, checked: Any, args: Namespace
) -> tuple[Inspection, Report]:
    """Export `q` to `--out`, and verify it against the float `model` on the batch `checked`.

    The file is first written to a temporary folder, so that one over `--max-bytes` never appears. A
    C file cannot be run, so the `.tflite` file that it embeds is verified in its place.
    """
    shapes = tf.nest.map_structure(lambda array: array.shape[1:], checked)
    is_open = any(None in x.shape[1:] for x in q.inputs)
    options: dict[str, Any] = {"input_shape": shapes} if is_open else {}
    if args.context:
        options, checked = {"context": args.context}, _first_texts(q, checked, args.context)
    options |= {"streaming": args.streaming, "target": args.target if args.target == CPU else None}
    with tempfile.TemporaryDirectory() as folder:
        is_c = args.out.suffix.lower() in C_SUFFIXES
        path = Path(folder, "model.tflite" if is_c else args.out.name)
        kqat.export(q, path, **options)
        inspection = kqat.inspect(path)
        if args.max_bytes and inspection.bytes > args.max_bytes:
            raise KqatError(
                f"The file would take {inspection.bytes:,} bytes, and --max-bytes allows "
                f"{args.max_bytes:,}. Raise that, or use a smaller model."
            )
        is_small = inspection.macs * len(tf.nest.flatten(checked)[0]) <= _MOST_REFERENCE_MACS
        kernels = None if is_small or is_onnx(path) or args.context else ("xnnpack",)
        report = kqat.verify(q, path, checked, kernels=kernels, reference=model)
        if is_c:
            kqat.export(q, args.out, example=checked, **options)
        else:
            with atomic_path(args.out) as temporary:
                shutil.copyfile(path, temporary)
    report.path = str(args.out)
    return inspection, report


def _first_texts(q: Any, checked: Any, context: int) -> Any:
    """Cut a language model's examples down to as many tokens as are worth checking one by one."""
    length = q.inputs[0].shape[1] or min(context, tf.nest.flatten(checked)[0].shape[1])
    return tf.nest.map_structure(lambda x: x[: max(_MOST_TOKENS // length, 1), :length], checked)


def _summary(args: Namespace, inspection: Inspection, report: Report, warning: str | None) -> str:
    """The command's last lines: the file, the two verdicts, and advice if the answers are lost."""
    # The search also checks the rare examples, which those for the report may lack.
    verdicts = [report.verdict, report.answers_verdict]
    if warning and report.ok:
        verdicts = [f"FAILED: {warning}"]
    lines = ["", f"Wrote {args.out}: {inspection.headline}", *verdicts]
    if warning or not report.answers.ok:
        ways = ["--max-bytes"] * bool(args.max_bytes) + ["--bits"] * bool(args.bit_widths)
        lines.append(f"Raise {' or '.join([*ways, '--steps'])}, and check the data's scale.")
    lines += [f"Wrote {path}" for path in (args.save, args.html) if path]
    return "\n".join(lines)
