"""The `kqat` command. It imports TensorFlow only once the arguments have been understood."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from kqat.cli.arguments import make_parser
from kqat.cli.process import interruptible, quiet_libraries
from kqat.core.errors import KqatError

__all__ = ["main"]

FAILED = 1
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = make_parser().parse_args(argv)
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
        advice = (
            " Add --resume to go on from the last checkpoint." if args.command == "train" else ""
        )
        print(f"kqat: interrupted.{advice}", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if args.traceback:
            raise
        print(f"kqat: error: {_one_line(error)}", file=sys.stderr)
        return FAILED
    return 0 if outcome is None or outcome.ok else FAILED


def _one_line(error: Exception) -> str:
    if isinstance(error, KqatError):
        return " ".join(line.strip() for line in str(error).splitlines())
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use '{error.filename}': {error.strerror}."
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line} (--traceback shows where)"
