"""Where the checkout and the tests' own files are."""

from pathlib import Path

SUPPORT = Path(__file__).resolve().parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
STORED_RUNS = TESTS / "stored_runs"
