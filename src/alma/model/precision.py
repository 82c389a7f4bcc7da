"""Make float32 mean float32, and one seed give one result.

By default CUDA convolves in TF32, with 10 bits of mantissa, and a program may ask the same of
matrix products. That rounding can move a score across its threshold, or a latent across a step.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import backends


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and its like, and restore the settings afterwards.

    PyTorch has two sets of flags, and reading an old one raises where a new one contradicts
    it. Models do read them, through `cudnn.flags` for one, so both sets are kept in agreement.
    """
    cuda = device.type == "cuda"
    with ExitStack() as undo:
        flags = _new_flags(cuda)
        for flag in flags:
            undo.callback(_restore, flag, flag.fp32_precision)
        if (products := _read(torch.get_float32_matmul_precision)) not in (None, "highest"):
            undo.callback(torch.set_float32_matmul_precision, products)
            torch.set_float32_matmul_precision("highest")
        if cuda and _read(partial(getattr, backends.cudnn, "allow_tf32")):
            undo.callback(setattr, backends.cudnn, "allow_tf32", True)
            backends.cudnn.allow_tf32 = False
        for flag in flags:
            if flag.fp32_precision not in ("none", "ieee"):
                flag.fp32_precision = "ieee"
        yield


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Choose CUDA's kernels that add in a fixed order. PyTorch warns of an operation with none."""
    with ExitStack() as undo:
        if device.type == "cuda":
            for name, value in (("benchmark", False), ("deterministic", True)):
                undo.callback(setattr, backends.cudnn, name, getattr(backends.cudnn, name))
                setattr(backends.cudnn, name, value)
            if not torch.are_deterministic_algorithms_enabled():
                lenient = torch.is_deterministic_algorithms_warn_only_enabled()
                undo.callback(torch.use_deterministic_algorithms, False, warn_only=lenient)
                torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def _new_flags(cuda: bool) -> list[Any]:
    """Return the flags that PyTorch has had since 2.9, one for each kind of operation."""
    if not hasattr(backends, "fp32_precision"):
        return []
    cpu: Any = backends.mkldnn
    cudnn: Any = backends.cudnn
    convolutions = (cudnn.conv, cudnn.rnn) if cuda else ()
    return [cpu.matmul, cpu.conv, cpu.rnn, backends.cuda.matmul, *convolutions]


def _read(old_flag: Callable[[], Any]) -> Any:
    try:
        return old_flag()
    except RuntimeError:  # the program uses the new flags
        return None


def _restore(flag: Any, precision: str) -> None:
    # A flag at "none" shows its parent's value, and should go on following that.
    for value in ("none", precision):
        if flag.fp32_precision != precision:
            flag.fp32_precision = value
