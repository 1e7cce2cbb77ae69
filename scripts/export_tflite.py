#!/usr/bin/env python3
"""The same as `kqat export`; see `--help`."""

import os
import sys

if __name__ == "__main__":
    # `import kqat` would load TensorFlow before the command could quieten it.
    os.execv(sys.executable, [sys.executable, "-m", "kqat", "export", *sys.argv[1:]])
