"""Helpers that several test files use."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def shared(relative):
    """Return a path in the shared material, or skip the test where that is absent."""
    path = ROOT / os.environ.get("ALMA_SHARED", "../shared") / relative
    if not path.exists():
        pytest.skip(f"{relative} is absent: set ALMA_SHARED to the folder of shared material")
    return path.resolve()
