"""`inspect`'s arena beside the least in which TFLite Micro's Python runtime runs each file.

    python benchmarks/arena.py FILE.tflite ...

It needs the extra `runtimes`.
"""

import os
import sys
from pathlib import Path

from tflite_micro.python.tflite_micro import runtime

from kqat.core.tables import table
from kqat.formats.litert import flatbuffer
from kqat.formats.litert.arena import arena_bytes


def loads_in(content, size):
    """In a process of its own, as an arena that is too small can crash the runtime."""
    child = os.fork()
    if not child:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        try:
            runtime.Interpreter.from_bytes(content, arena_size=size)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def least_arena(content, guess):
    """To 16 bytes. None if the file does not load at all."""
    fails, loads = 0, guess // 8 + 256
    if not loads_in(content, 16 * loads):
        return None
    while loads - fails > 1:
        middle = (fails + loads) // 2
        fails, loads = (fails, middle) if loads_in(content, 16 * middle) else (middle, loads)
    return 16 * loads


def main():
    rows = []
    for path in map(Path, sys.argv[1:]):
        content = path.read_bytes()
        stated = arena_bytes(flatbuffer.decode(content))
        needed = least_arena(content, stated)
        found = [f"{needed:,}", f"{stated / needed:.3f}"] if needed else ["does not load", ""]
        rows.append([path.name, f"{stated:,}", *found])
    print(table(["File", "Stated", "Needed", "Ratio"], rows))


if __name__ == "__main__":
    main()
