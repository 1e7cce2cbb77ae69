"""Process-wide set-up around a command: hiding the libraries' logs, and handling signals."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr

_LIBRARIES = r"(tensorflow\w*|keras|tf_keras|ai_edge_litert|google|huggingface_hub)(\.|$)"


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide what TensorFlow, Keras and LiteRT log. kqat's own warnings still show."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=_LIBRARIES)
        warnings.showwarning = lambda message, *_, **__: print(
            f"kqat: warning: {message}", file=sys.stderr
        )
        if sys.stderr is sys.__stderr__:
            stack.enter_context(_native_stderr_discarded())
        yield


@contextmanager
def _native_stderr_discarded() -> Iterator[None]:
    """Discard what native code writes to standard error, while Python's `sys.stderr` still shows.

    Some C++ code writes to descriptor 2 whatever TF_CPP_MIN_LOG_LEVEL says.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    sys.stderr.flush()
    # Never closed: libraries keep the `sys.stderr` that they see on import.
    terminal = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    # Without this, a crash in native code would end the process without a word.
    faulthandler.enable(terminal, all_threads=False)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        with redirect_stderr(terminal):
            yield
    finally:
        os.dup2(terminal.fileno(), 2)


@contextmanager
def interruptible() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a half-written file is removed.

    Python lets only the main thread set a handler, so in any other thread this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def stop_at_once_on_signals() -> None:
    """Let SIGINT and SIGTERM kill the process, with no clean-up.

    A worker that waits for another sits in native code, where no Python handler can run.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
