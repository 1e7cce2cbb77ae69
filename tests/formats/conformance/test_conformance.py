"""Whatever a target accepts runs right on its real runtime, and whatever it refuses fails there."""

import re
from pathlib import Path

import pytest
from formats.conformance import harness
from formats.conformance.samples import SAMPLES
from runtimes import installed

SHARES = 4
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


@pytest.mark.parametrize("share", range(SHARES))
def test_every_sample_at_every_width(share):
    installed("tflite-micro", "tflite_micro")
    installed("ethos-u-vela", "ethosu.vela")
    samples = dict(list(SAMPLES.items())[share::SHARES])
    surprises = []
    for target, cases in harness.cases_for(samples, RUNTIMES).items():
        for runtime in RUNTIMES[target]:
            faults = harness.run(harness.command_for(runtime), list(cases.values()))
            for (key, case), fault in zip(cases.items(), faults, strict=True):
                # The API that has the cache loads no variable, which the fused LSTM needs.
                is_beyond = runtime == "cache" and any(x.is_variable for x in case.file.tensors())
                if bool(fault) != bool(case.refusal or is_beyond):
                    surprises.append((runtime, target, *key, fault or case.refusal))
        if target in ("micro", "ethos-u"):
            refused = {name for (name, _), case in cases.items() if case.refusal}
            assert refused == documented_refusals(target) & set(samples), target
    assert not surprises


def test_a_wrong_result_and_a_refusal_are_both_faults():
    sample = SAMPLES["dense"]
    case = harness.case_of(harness.quantized(sample, (8, 8), None), sample.x, "litert")
    shifted = case._replace(expected=[y // 2 for y in case.expected])
    broken = case._replace(job={**case.job, "content": case.job["content"][:200]})
    right, wrong, refused = harness.run(harness.command_for("xnnpack"), [case, shifted, broken])
    assert right is None and "steps off" in wrong and refused.startswith("refused")
