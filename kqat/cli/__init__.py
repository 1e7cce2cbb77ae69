"""The `kqat` command. It imports TensorFlow only once the arguments have been understood.

- `arguments.py`: the flags. `recipes.py`: named sets of flags for `kqat train`.
- `commands.py`: a function for each command. The longest is in `quantize.py`.
- `labelled_data.py`: the images that `evaluate` and `verify` run a model on.
- `unlabelled_data.py`: the inputs of `quantize` and of `verify --inputs`.
- `tables.py`: CSV and text files. `table_scores.py`: `evaluate` on a CSV file.
- `scale_check.py`: refuses data that is not scaled as the model expects.
- `outputs.py`: what a command prints, and checks of the files that it will write.
- `process.py`: the libraries' logs, and signals.
"""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from kqat.cli.arguments import make_parser
from kqat.cli.process import interruptible, quiet_libraries
from kqat.core import KqatError

__all__ = ["main"]

FAILED = 1
INTERRUPTED = 130  # as a shell reports Ctrl-C: 128 + SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and print its results or a one-line error.

    Args:
        argv: The words after `kqat`. None takes them from `sys.argv`.

    Returns:
        The exit status: 0, `FAILED` or `INTERRUPTED`.

    Raises:
        SystemExit: After `--help` or `--version`, or with status 2 for flags that are not
            understood.
    """
    args = make_parser().parse_args(argv)
    os.environ["KERAS_BACKEND"] = "tensorflow"  # a .keras file opens under any, and kqat needs this
    try:
        with (
            interruptible(),
            nullcontext() if args.verbose else quiet_libraries(),
            redirect_stdout(sys.stderr if args.json else sys.stdout),
        ):
            from kqat.cli import commands

            outcome = commands.run(args)
        if outcome:
            print(json.dumps(outcome.data, indent=2) if args.json else outcome.text, flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except KeyboardInterrupt:
        advice = " Add --resume to go on from the last checkpoint."
        print("kqat: interrupted." + (advice if args.command == "train" else ""), file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        print(f"kqat: error: {_one_line(error)}", file=sys.stderr)
        return FAILED
    return 0 if outcome is None or outcome.ok else FAILED


def _one_line(error: Exception) -> str:
    """An error as one line for the user. An unexpected one also gives its type."""
    if isinstance(error, KqatError):
        return " ".join(line.strip() for line in str(error).splitlines())
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use '{error.filename}': {error.strerror}."
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line} (--traceback shows where)"
