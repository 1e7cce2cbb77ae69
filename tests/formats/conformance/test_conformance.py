"""Whatever a target accepts runs right on its real runtime, and whatever it refuses fails there."""

import functools
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from formats.conformance import harness
from formats.conformance.samples import ON_INTEGERS, ON_REALS, SAMPLES
from runtimes import installed
from support import quick

from kqat.formats.litert.arithmetic_limits import check_sums

OPERATORS = {*ON_REALS, *ON_INTEGERS}
OPTIONAL = {"micro": ("tflite-micro", "tflite_micro"), "vela": ("ethos-u-vela", "ethosu.vela")}
RUNTIMES = {
    "litert": ["xnnpack", "builtin", "reference", "cache"],
    "micro": ["micro"],
    "micro-compressed": ["micro"],
    "ethos-u": ["vela"],
}


def documented_refusals(target):
    page = (Path(__file__).parents[3] / "docs/targets.md").read_text("utf-8")
    row = re.search(
        rf'^\| `"{target}"` \|(.*)', page.split("## What each refuses")[1], re.MULTILINE
    )
    return set(re.findall(r"`(\w+)`", row[1]))


@pytest.fixture(scope="session")
def worker():
    """Gives a runtime's worker, which starts when it is first asked for and serves every test."""
    with ExitStack() as stack:

        @functools.cache
        def started(runtime):
            if runtime in OPTIONAL:
                installed(*OPTIONAL[runtime])
            return stack.enter_context(harness.worker_for(runtime))

        yield started


def is_operator_on_litert(name, target):
    return name in OPERATORS and target == "litert"


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=quick if is_operator_on_litert(name, target) else ())
        for name in SAMPLES
        for target in RUNTIMES
        if harness.has_own_files(name, target)
    ],
)
def test_a_sample_at_every_width(name, target, worker, tmp_path):
    workers = {runtime: worker(runtime) for runtime in RUNTIMES[target]}
    cases = harness.cases_for(name, target)
    for bits, case in cases.items():
        # The API that has the cache loads no variable, which the fused LSTM needs.
        has_variables = any(tensor.is_variable for tensor in case.file.tensors())
        for runtime, find_fault in workers.items():
            fault, must_fail = (
                find_fault(case),
                case.refusal or (runtime == "cache" and has_variables),
            )
            assert bool(fault) == bool(must_fail), (runtime, bits, fault or case.refusal)
        if is_operator_on_litert(name, target) and bits[0] == 8:
            check_sums(case.file)
            (path := tmp_path / "q.tflite").write_bytes(case.job["content"])
            model, q = harness.original_of(name).model, harness.quantized(name, bits, target)
            harness.assert_holds_operator(name, model, q, path, SAMPLES[name].x)
    if target in ("micro", "ethos-u"):
        is_refused = any(case.refusal for case in cases.values())
        assert is_refused == (name in documented_refusals(target))


def test_a_wrong_result_and_a_refusal_are_both_faults(worker):
    case = harness.case_of(
        harness.quantized("dense", (8, 8), "litert"), SAMPLES["dense"].x, "litert"
    )
    shifted = case._replace(expected=[y // 2 for y in case.expected])
    broken = case._replace(job={**case.job, "content": case.job["content"][:200]})
    wrong, refused, right = map(worker("xnnpack"), [shifted, broken, case])
    assert right is None and "steps off" in wrong and refused.startswith("refused")
