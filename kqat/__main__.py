"""Makes `python -m kqat` run the `kqat` command, which is in `kqat.cli`."""

import sys

from kqat.cli import main

if __name__ == "__main__":
    sys.exit(main())
