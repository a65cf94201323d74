"""The engine beside stock transformers, in one run: `make bench`."""

import sys
from pathlib import Path

# The baseline is the tests' oracle, and a checkout that is not installed will do.
sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("tests", "pipeline")]
