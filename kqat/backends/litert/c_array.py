"""A `.tflite` file as C++ source, for firmware that has no file system."""

import re
from pathlib import Path

_PER_LINE = 16
_LITERALS = [f"0x{byte:02x}," for byte in range(256)]


def c_source(content: bytes, path: Path) -> bytes:
    """A header stands alone. A source file defines symbols that others declare `extern`."""
    symbol = "g_" + re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    rows = (content[start : start + _PER_LINE] for start in range(0, len(content), _PER_LINE))
    is_header = path.suffix.lower() == ".h"
    linkage = "static" if is_header else "extern"
    preamble = ["#pragma once", "#ifndef __cplusplus", "#include <stdalign.h>", "#endif"]
    lines = [
        "// A TFLite model, written by kqat.",
        *(preamble if is_header else []),
        "",
        f"alignas(16) {linkage} const unsigned char {symbol}[] = {{",
        *("  " + " ".join(_LITERALS[byte] for byte in row) for row in rows),
        "};",
        f"{linkage} const unsigned int {symbol}_len = {len(content)};",
        "",
    ]
    return "\n".join(lines).encode("ascii")
