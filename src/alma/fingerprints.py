"""Tell whether a model is the one that some stored work was made with."""

import hashlib

import torch
from torch import Tensor

from alma.autoencoder import Autoencoder, Tracer
from alma.rows import generator_for


def digest_of(model: Autoencoder) -> str:
    """Hash the weights and the user's hints."""
    digest = hashlib.sha256()
    for name, hint in model._hints.items():
        plain = sorted(hint) if name == "surrogates" else "function" if callable(hint) else hint
        digest.update(repr((name, plain)).encode())
    for name, tensor in model.module.state_dict().items():
        if (
            isinstance(tensor, Tensor)
            and tensor.layout == torch.strided
            and not tensor.is_quantized
        ):
            digest.update(repr((name, tuple(tensor.shape))).encode())
            digest.update(
                tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def behaviour_of(tracer: Tracer, image: Tensor) -> list[float]:
    """Return a few numbers that change when the model's output for `image` does."""
    if not tracer.repeatable:
        return []
    output = tracer.reconstruct(image.to(tracer.device), [0]).flatten().cpu().double()
    draws = generator_for("behaviour")
    directions = (torch.randn(len(output), generator=draws).double() for _ in range(4))
    return [float(output @ direction / direction.norm()) for direction in directions]
