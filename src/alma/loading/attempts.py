"""Try a model on a few inputs, where failing is an answer."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from alma.errors import raise_if_out_of_memory
from alma.model import Autoencoder
from alma.model.mixing import mixes_rows
from alma.model.noise import SeededNoise


def attempt(model: Autoencoder, rows: Tensor, indices: Sequence[int]) -> Tensor | Exception:
    """Return the model's output as it is served, or its error. Each input has noise of its own."""
    device = model.placement()[0] or rows.device
    try:
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            SeededNoise(indices, device),
        ):
            return model.run(rows, indices, served=True)[0]
    except Exception as error:
        raise_if_out_of_memory(error)
        return error


def runs(model: Autoencoder, rows: Tensor, count: int | None = None) -> bool:
    """Whether the model takes these rows, repeated to make `count` of them."""
    chosen = rows[torch.arange(count or len(rows)) % len(rows)]
    return isinstance(attempt(model, chosen, [0] * len(chosen)), Tensor)


def mixes(model: Autoencoder, rows: Tensor) -> bool:
    """Whether the model's output for one input depends on the others in its batch."""
    return mixes_rows(lambda batch: attempt(model, batch, [0] * len(batch)), rows)


def start_alike(first: Tensor | Exception, second: Tensor | Exception) -> bool:
    """Whether two outputs begin with the same row."""
    if isinstance(first, Exception) or isinstance(second, Exception):
        return False
    return torch.allclose(first[:1], second[:1], rtol=1e-3, atol=1e-3, equal_nan=True)
