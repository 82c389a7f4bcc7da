"""Tell whether a model is the one that some stored work was made with."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from alma.model import Autoencoder, Tracer
from alma.rows import generator_for


def weights_digest(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, tensor in state.items():
        if (
            isinstance(tensor, Tensor)
            and tensor.layout == torch.strided
            and not tensor.is_quantized
        ):
            values = tensor.detach().cpu().reshape(-1).contiguous()
            digest.update(repr((name, tuple(tensor.shape))).encode())
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_of(model: Autoencoder) -> str:
    """Hash the weights and the user's hints."""
    hints = model._hints | {"surrogates": sorted(model._hint("surrogates"))}
    plain = {name: "function" if callable(hint) else hint for name, hint in hints.items()}
    return hashlib.sha256(
        repr((plain, weights_digest(model.module.state_dict()))).encode()
    ).hexdigest()


def behaviour_of(tracer: Tracer, image: Tensor) -> list[float]:
    """Return a few numbers that change when the model's output for `image` does."""
    if not tracer.repeatable:
        return []
    output = tracer.reconstruct(image.to(tracer.device), [0]).flatten().cpu().double()
    draws = generator_for("behaviour")
    directions = (torch.randn(len(output), generator=draws).double() for _ in range(8))
    return [float(output @ direction / direction.norm()) for direction in directions]
