"""The optional runtimes that tests run files on."""

import importlib.metadata

import pytest


def installed(package, module):
    """The module. Only a missing package is a reason to skip: a broken one fails."""
    try:
        importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{package} is not installed. The extra `runtimes` has it.")
    return importlib.import_module(module)


def micro_runtime():
    return installed("tflite-micro", "tflite_micro.python.tflite_micro.runtime")


def on_micro(path, codes, outputs=1, arena=2**22):
    micro = micro_runtime().Interpreter.from_file(str(path), arena_size=arena)
    for index, array in enumerate(codes):
        micro.set_input(array, index)
    micro.invoke()
    return [micro.get_output(index) for index in range(outputs)]
