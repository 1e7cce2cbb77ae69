#!/usr/bin/env python3
"""Runs `kqat export` with this script's arguments. `--help` lists them."""

import sys

from kqat.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
