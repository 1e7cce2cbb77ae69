"""A worker that runs files on one runtime, each in a forked process with a time limit.

    python runner.py RUNTIME

It loads the runtime once, and then answers each job on its standard input until that closes. Jobs
and results are pickles of plain data. A result is the outputs of each run, or a text that says how
the job failed. It needs only NumPy and that runtime, so that any environment can run it.
"""

import contextlib
import importlib
import io
import os
import pickle
import re
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

SECONDS = 10
WORKER = runpy.run_path(str(Path(__file__).parents[3] / "kqat/formats/litert/running/worker.py"))


def plain(arrays):
    """NumPy 1 cannot read the pickles of NumPy 2."""
    return [(x.dtype.name, x.shape, x.tobytes()) for x in map(np.asarray, arrays)]


def arrays(items):
    return [np.frombuffer(data, dtype).reshape(shape).copy() for dtype, shape, data in items]


def litert(resolver):
    return lambda job: WORKER["on_litert"](job["content"], resolver)


def with_weight_cache(job):
    from ai_edge_litert import compiled_model, cpu_options, options

    Path("model.tflite").write_bytes(job["content"])
    cpu = cpu_options.CpuOptions(xnnpack_weight_cache_path=os.path.abspath("cache"))
    for _ in ("fills the cache", "reads it"):
        chosen = options.Options(cpu_options=cpu)
        model = compiled_model.CompiledModel.from_file("model.tflite", options=chosen)

    def run(inputs):
        sources, sinks = model.create_input_buffers(0), model.create_output_buffers(0)
        for buffer, array in zip(sources, inputs, strict=True):
            buffer.write(array.view(np.int8))  # it has no way to write int16
        model.run_by_index(0, sources, sinks)
        pairs = zip(sinks, job["outputs"], strict=True)
        return [
            y.read(int(np.prod(shape)) * np.dtype(dtype).itemsize, np.int8).view(dtype)
            for y, (dtype, shape) in pairs
        ]

    return run


def tflite_runtime(job):
    from tflite_runtime.interpreter import Interpreter

    return WORKER["on_interpreter"](Interpreter(model_content=job["content"]))


def micro(job):
    return WORKER["on_micro"](job["content"], len(job["outputs"]), 2**24)


def openvino(job):
    import openvino

    Path("model.tflite").write_bytes(job["content"])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    if not re.search(r"vnni|asimd", Path("/proc/cpuinfo").read_text()):
        settings["LP_TRANSFORMS_MODE"] = False  # its int8 sums would saturate, for any file
    model = openvino.Core().compile_model("model.tflite", "CPU", settings)
    return lambda inputs: list(model(list(inputs)).to_tuple())


def vela(job):
    """It computes nothing, so a file passes if all its operators go to the NPU."""
    from ethosu.vela import vela

    Path("model.tflite").write_bytes(job["content"])
    with contextlib.redirect_stdout(io.StringIO()) as report:
        vela.main(["model.tflite", "--accelerator-config", "ethos-u55-256"])
    if not re.search(r"CPU operators = 0 ", report.getvalue()):
        raise RuntimeError(f"on the CPU: {report.getvalue().partition('Shared_Sram')[2][:400]}")
    return lambda inputs: []


# Each with the module that it needs, which is loaded once.
RUNTIMES = {
    "xnnpack": (litert("AUTO"), "ai_edge_litert.interpreter"),
    "builtin": (litert("BUILTIN_WITHOUT_DEFAULT_DELEGATES"), "ai_edge_litert.interpreter"),
    "reference": (litert("BUILTIN_REF"), "ai_edge_litert.interpreter"),
    "cache": (with_weight_cache, "ai_edge_litert.compiled_model"),
    "tflite-runtime": (tflite_runtime, "tflite_runtime.interpreter"),
    "micro": (micro, "tflite_micro.python.tflite_micro.runtime"),
    "openvino": (openvino, "openvino"),
    "vela": (vela, "ethosu.vela.vela"),
}


def in_own_process(load, job):
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log"), Path(folder, "result")
        if not (child := os.fork()):
            try:
                os.chdir(folder)
                signal.alarm(SECONDS)
                with log.open("w") as stream:
                    for descriptor in (1, 2):
                        os.dup2(stream.fileno(), descriptor)
                run = load(job)
                result.write_bytes(pickle.dumps([plain(run(arrays(x))) for x in job["runs"]]))
            except BaseException as error:
                print(error, file=sys.stderr, flush=True)
            finally:
                os._exit(0)
        _, status = os.waitpid(child, 0)
        if result.exists():
            return pickle.loads(result.read_bytes())
        end = signal.Signals(os.WTERMSIG(status)).name if os.WIFSIGNALED(status) else "refused"
        return f"{end}: {' '.join(log.read_text(errors='replace').split())[-400:]}"


def main(runtime):
    load, module = RUNTIMES[runtime]
    # Runtimes print to the standard output, so the results get a descriptor of their own.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as results:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        importlib.import_module(module)
        while sys.stdin.buffer.peek():
            pickle.dump(in_own_process(load, pickle.load(sys.stdin.buffer)), results)
            results.flush()


if __name__ == "__main__":
    main(sys.argv[1])
