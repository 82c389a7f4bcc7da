"""Wrap a model file by the shape that it declares for its input."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from alma.errors import AlmaError
from alma.model import Autoencoder

MOST_BYTES = 2**31 - 1
"""Of a model's file with its external weights. It is the most that Protocol Buffers can hold."""
_CHANNELS = (1, 3, 4)


def require_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise AlmaError(
            f"{path} holds {size / 2**30:.1f} GiB, and alma reads model files of up to 2 GiB. "
            "Give the PyTorch model, or a function that calls it: alma.Autoencoder(function)."
        )


def wrapped(module: nn.Module, shape: Sequence[int | None], *notes: str) -> Autoencoder:
    """`shape` is that of one input, with None for a side that may vary.

    No such file says what range it reads. Pictures are tried in the usual ones. All else is raw.
    """
    if len(shape) != 3 or not (shape[0] in _CHANNELS or shape[2] in _CHANNELS):
        return Autoencoder(module, value_range=None).described(*notes)
    picture = shape if shape[0] in _CHANNELS else (shape[2], *shape[:2])
    known = [side for side in picture if side]
    model = Autoencoder(module).described(*notes, units="guessed")
    return model.described(input_shape=known if len(known) == 3 else None)
