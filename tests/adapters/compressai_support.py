"""The real CompressAI, installed without the packages that its data sets and point clouds need."""

import importlib
import importlib.util
import sys
from functools import cache
from unittest.mock import MagicMock

import pytest

_UNUSED = """torch_geometric torch_geometric.data torch_geometric.data.datapipes
torch_geometric.transforms torchvision torchvision.transforms pytorch_msssim"""


@cache
def models():
    """Return `compressai.models`, or skip the test."""
    if importlib.util.find_spec("compressai") is None:
        pytest.skip("needs: pip install --no-deps compressai==1.2.8")
    absent = [n for n in _UNUSED.split() if importlib.util.find_spec(n.split(".")[0]) is None]
    stub = MagicMock(
        BaseTransform=object, Center=object, functional_transform=lambda _: lambda c: c
    )
    sys.modules.update(dict.fromkeys(absent, stub))
    try:
        return importlib.import_module("compressai.models")
    finally:
        for name in absent:  # other libraries would take the stubs for the packages
            del sys.modules[name]
