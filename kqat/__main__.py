"""`python -m kqat`."""

import sys

from kqat.cli import main

if __name__ == "__main__":
    sys.exit(main())
