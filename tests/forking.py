"""A quick start for the process in which each export tries out its file.

Starting Python and loading LiteRT takes half the time of a small test. Under the fixture
`forked_workers`, kqat's worker script runs as it is, in a fork of a process that has done both.
That process is this file, run as a script. It takes one line a job, and answers with the exit code.
"""

import importlib
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

STREAMS = ("stdin", "stdout", "stderr")


@contextmanager
def forking_run(script, folder):
    """A stand-in for `subprocess.run` that forks for `script`. Its streams go in `folder`."""
    usual_run, command = subprocess.run, [sys.executable, "-P", __file__, script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def run(command, **options):
            if command[-1] != script:
                return usual_run(command, **options)
            stdin, stdout, stderr = (Path(folder, name) for name in STREAMS)
            stdin.write_bytes(options["input"])
            server.stdin.write(b"%f\n" % options["timeout"])
            server.stdin.flush()
            code = int(server.stdout.readline())
            return subprocess.CompletedProcess(
                command, code, stdout.read_bytes(), stderr.read_bytes()
            )

        yield run


def serve(script, folder):
    for runtime in ("ai_edge_litert.interpreter", "tflite_micro.python.tflite_micro.runtime"):
        with suppress(ImportError):
            importlib.import_module(runtime)
    for seconds in sys.stdin.buffer:
        if not (child := os.fork()):
            for descriptor, name in enumerate(STREAMS):
                with open(Path(folder, name), "wb" if descriptor else "rb") as stream:
                    os.dup2(stream.fileno(), descriptor)
            signal.setitimer(signal.ITIMER_REAL, float(seconds))
            runpy.run_path(script, run_name="__main__")
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
