"""The entry point of `python -m graphkiln`."""

import sys

from graphkiln.cli import main

sys.exit(main())
