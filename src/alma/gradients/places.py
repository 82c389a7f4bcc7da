"""Say where in a model the running operation is, from Python's stack."""

import sys
from collections.abc import Hashable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from alma.model import nested

_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent), nested.__file__)
_CALLING = nn.Module._call_impl.__code__


def here() -> Hashable:
    """Identify the running line and module, whichever branches the pass has taken so far."""
    line = None
    for frame in _frames():
        if frame.f_code is _CALLING:
            return id(frame.f_locals["self"]), line
        if line is None and not _is_plumbing(frame.f_code.co_filename):
            line = id(frame.f_code), frame.f_lasti
    return line


def in_words(model: nn.Module) -> tuple[str, str]:
    """Return the name of the running module of `model`, and the file and line of its code."""
    names = {id(module): name for name, module in model.named_modules()}
    running = (id(frame.f_locals["self"]) for frame in _frames() if frame.f_code is _CALLING)
    module = next((names[module] for module in running if module in names), "")
    frame = next(frame for frame in _frames() if not _is_plumbing(frame.f_code.co_filename))
    if frame.f_globals.get("__name__", "").startswith("alma.model"):
        return module, ""
    return module, f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def in_pytorch_itself() -> bool:
    """Whether PyTorch's own Python code called the operation, as its checks of arguments do."""
    own = str(Path(__file__).parent)
    caller = next(frame for frame in _frames() if not frame.f_code.co_filename.startswith(own))
    return caller.f_globals.get("__name__", "").startswith("torch.distributions")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@cache
def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) or "contextlib" in file
