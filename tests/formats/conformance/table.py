"""Prints the two tables of docs/targets.md.

    PYTHONPATH=tests python -m formats.conformance.table [RUNTIME=PYTHON ...]

`tflite-runtime` and `openvino` need environments of their own. Give the Python of each to run it.
"""

import itertools
import sys
from collections import Counter

from formats.conformance import harness
from formats.conformance.samples import SAMPLES

from kqat.formats.litert.releases import OLDEST_TESTED, least_release

ROWS = [
    ("LiteRT, XNNPACK", "xnnpack", "litert"),
    ("LiteRT, XNNPACK's weight cache", "cache", "litert"),
    ("LiteRT without XNNPACK", "builtin", "litert"),
    ("LiteRT's reference kernels", "reference", "litert"),
    ("`tflite-runtime` 2.14", "tflite-runtime", "litert"),
    ("OpenVINO", "openvino", "litert"),
    ("TFLite Micro", "micro", "micro"),
    ("TFLite Micro", "micro", "micro-compressed"),
    ("Vela", "vela", "ethos-u"),
]


def outcome(runtime, case, fault):
    is_too_old = runtime == "tflite-runtime" and least_release(case.file).number > OLDEST_TESTED
    if case.refusal or is_too_old:
        return "foretold" if fault else "needless"
    return "right" if fault is None else "wrong" if "steps off" in fault else "fails"


def print_runs(cases, pythons):
    print(
        "| Runtime | Target | Widths | Right | Refused by kqat | Refused by the runtime | Wrong |"
    )
    print("|---|---|---|---|---|---|---|")
    for title, runtime, target in ROWS:
        if runtime in ("tflite-runtime", "openvino") and runtime not in pythons:
            continue
        with harness.worker_for(runtime, pythons.get(runtime, sys.executable)) as find_fault:
            faults = list(map(find_fault, cases[target].values()))
        counts = {}
        for ((name, bits), case), fault in zip(cases[target].items(), faults, strict=True):
            widths = "all" if runtime not in pythons else "int8" if bits == (8, 8) else "others"
            found = outcome(runtime, case, fault)
            counts.setdefault(widths, Counter())[found] += 1
            if found in ("needless", "wrong"):
                print(found, runtime, name, bits, fault or "", file=sys.stderr)
        for widths, n in counts.items():
            cells = [n["right"], n["foretold"] + n["needless"], n["fails"], n["wrong"]]
            print(f'| {title} | `"{target}"` | {widths} | {" | ".join(map(str, cells))} |')


def print_refusals(cases):
    print("| Target | At every width | With 16-bit activations only |\n|---|---|---|")
    for target in ("micro", "ethos-u"):
        refused = [key for key, case in cases[target].items() if case.refusal]
        always = [name for name, bits in refused if bits == (8, 8)]
        wide = dict.fromkeys(name for name, _ in refused if name not in always)
        cells = (" ".join(f"`{name}`" for name in names) for names in (always, wide))
        print(f'| `"{target}"` | {" | ".join(cells)} |')


def all_cases():
    """By target, and then by a sample's name and widths."""
    cases = {target: {} for _, _, target in ROWS}
    for name, target in itertools.product(SAMPLES, cases):
        if harness.has_own_files(name, target):
            cases[target] |= {(name, b): x for b, x in harness.cases_for(name, target).items()}
    return cases


if __name__ == "__main__":
    built = all_cases()
    print_runs(built, dict(argument.split("=") for argument in sys.argv[1:]))
    print()
    print_refusals(built)
