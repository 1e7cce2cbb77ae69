#!/usr/bin/env python3
"""The same as `kqat train`; see `--help`."""

import sys

from kqat.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
