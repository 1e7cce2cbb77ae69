"""Takes the samples, at each width and for each target, through real runtimes."""

import functools
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from formats.conformance import runner
from formats.conformance.samples import SAMPLES, model_of
from support import decibels, read

import kqat
from kqat.convert.conversion import convert
from kqat.convert.original import Original
from kqat.convert.passes.choices import Annotator
from kqat.core.targets import TARGETS
from kqat.formats.deployed.lowering import ExportSpec
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.compression import with_decoders
from kqat.formats.litert.lowering import lower
from kqat.formats.litert.operators import layer_tolerance
from kqat.formats.litert.targets import check_target
from kqat.layers.base import Mode
from kqat.layers.replay import Replay
from kqat.scheme import Scheme

RUNS = 4
LOOP_SHARE = 1 / 128  # of its range, by which a recurrent layer may be off


def widths_of(sample):
    if sample.has_kernel:
        return [(8, 8), (4, 8), (2, 8), (8, 16), (4, 16)]
    return [(8, 8)] if sample.x.dtype == "int32" and sample.x.min() >= 0 else [(8, 8), (8, 16)]


# The caches are small because the tests of one sample follow each other.
@functools.lru_cache(maxsize=1)
def original_of(name):
    sample = SAMPLES[name]
    return Original(model_of(sample.steps, sample.x), sample.x, None)


def quantized(name, bits, target):
    """A sample as `quantize_model` makes it for the target, even if that would then refuse it."""
    # Only at 16 bits does the device change the model. The rest is up to the export.
    return _quantized(name, bits, target.removesuffix("-compressed") if bits[1] > 8 else "litert")


@functools.lru_cache(maxsize=16)
def _quantized(name, bits, target):
    sample = SAMPLES[name]
    scheme = Scheme(bits=bits, per_channel=(sample.per_channel, False))
    q = convert(original_of(name), (), Annotator(scheme, (), (), target)).q
    kqat.calibrate(q, sample.x, "minmax", verbose=False)
    return q


def assert_holds_operator(operator, model, q, path, x):
    """`q` has the operator, its file is `q` in integers only, and that answers as `model` does."""
    assert operator in [call.site.op for call in Replay(q).deployed_calls()]
    report = kqat.verify(q, path, x)
    assert report.ok, str(report)
    assert not any(tensor.is_float for tensor in read(path).main.tensors())
    assert decibels(model(x), kqat.TFLiteModel(path).predict(x)) > 25


class Case(NamedTuple):
    """A file for a target, written even if that refuses it, and what its model gives."""

    file: object
    refusal: str | None
    job: dict
    expected: list
    allowed: Callable[[], list]  # each output's error in steps, which takes long to work out


def case_of(q, x, target, batch_size=1):
    replay = Replay(q)
    lowered, _ = lower(replay, ExportSpec([x.shape[1:]], batch_size), TARGETS[target])
    file = lowered.file
    try:
        check_target(file, TARGETS[target])
        refusal = None
    except kqat.KqatError as error:
        refusal = str(error)
    (source,), sinks = file.main.inputs, file.main.outputs
    codes = source.codes(x[:: len(x) // RUNS])
    values = source.real(codes).astype(x.dtype)
    results = replay.run([values], Mode.DEPLOYED)
    job = {
        "content": flatbuffer.encode(with_decoders(file)),
        "runs": [runner.plain([rows]) for rows in np.split(codes, RUNS // (batch_size or 2))],
        "outputs": [(y.dtype, y.shape) for y in sinks],
    }
    expected = [y.codes(r) for y, r in zip(sinks, results, strict=True)]
    allowed = functools.cache(lambda: allowed_steps(replay, lowered, values, expected))
    return Case(file, refusal, job, expected, allowed)


def has_own_files(name, target):
    """Compression changes only kernels, so any other sample's file is that for plain Micro."""
    return target != "micro-compressed" or SAMPLES[name].has_kernel


def cases_for(name, target):
    """A sample's case at each of its widths."""
    sample = SAMPLES[name]
    return {
        bits: case_of(quantized(name, bits, target), sample.x, target) for bits in widths_of(sample)
    }


def allowed_steps(replay, lowered, values, expected):
    """How far the outputs move if each layer in turn is as far off as `verify` allows, added up."""
    sinks, random = lowered.file.main.outputs, np.random.default_rng(0)
    allowed = np.zeros(len(sinks))
    for call in replay.deployed_calls():
        tensor = lowered.tensors.get(call.outputs[0])
        operators = [op for op in lowered.file.main.operators if op.layer == call.name]
        rounds = operators and not call.loop and (call.grid or call.op.rounds)
        if call.site.op in ("EveryStep", "LastStep"):  # with the errors of all the loop's steps
            size = LOOP_SHARE * 2**call.site.format.bits * tensor.scale[0]
        elif rounds and tensor and tensor.scale is not None:
            size = layer_tolerance(call.site.op, operators) * tensor.scale[0]
        else:
            continue
        found = {}
        for each, _, results in replay.walk([values], Mode.DEPLOYED):
            if each is call:
                shift = size * np.float32(random.choice([-1, 1], results[0].values.shape))
                results[0] = results[0]._replace(values=results[0].values + shift)
            found[each.outputs[0]] = results[0]
        for index, (key, y) in enumerate(zip(replay.outputs, sinks, strict=True)):
            moved = np.abs(np.float64(y.codes(found[key].values)) - expected[index]).max()
            allowed[index] += moved if y.scale is not None else 0
    return list(allowed)


@contextmanager
def worker_for(runtime, python=sys.executable):
    """A function that runs a case. It gives what went wrong, or None if the file is the model."""
    command = [python, runner.__file__, runtime]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def find_fault(case):
            pickle.dump(case.job, process.stdin)
            process.stdin.flush()
            return fault_of(case, pickle.load(process.stdout))

        yield find_fault


def fault_of(case, result):
    if isinstance(result, str):
        return result
    by_output = zip(*map(runner.arrays, result), strict=True)  # none from a compiler
    for index, (expected, parts) in enumerate(zip(case.expected, by_output, strict=False)):
        distance = np.abs(np.float64(parts).reshape(expected.shape) - expected).max()
        if distance != 0 and not distance <= (allowed := case.allowed()[index]):
            return f"{distance:.0f} steps off, where {allowed:.0f} are allowed"
    return None
