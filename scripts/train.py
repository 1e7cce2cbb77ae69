#!/usr/bin/env python3
"""Runs `kqat train` with this script's arguments. `--help` lists them."""

import sys

from kqat.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
