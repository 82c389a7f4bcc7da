"""Describe a model well enough to find it again, on any device, and to refuse any other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alma.auditing.store.run_store import behaves_alike
from alma.model import Autoencoder, traced
from alma.model.fingerprints import behaviour_of, rounding_of, weights_digest
from alma.rows import generator_for
from alma.serialising import to_plain


def identify(model: Autoencoder, shape: Sequence[int], pictures: bool) -> dict[str, Any]:
    image = _test_input(shape)
    with traced(model, image) as tracer:
        behaviour = behaviour_of(tracer, image)
        latent = [tap.name for tap in tracer.layout.latents]
    storable = {k: v for k, v in vars(model.hints).items() if k != "surrogates" and not callable(v)}
    return {
        "source": model.about.source,
        "weights": weights_digest(model.module.state_dict()),
        **behaviour,
        "hints": storable,
        "warnings": list(model.about.warnings),
        "latent": latent,
        "input_shape": list(shape),
        "picture_shape": list(shape) if pictures else None,
    }


def behaves_as_stored(model: Autoencoder, identity: dict[str, Any]) -> bool:
    found = to_plain(identify(model, identity["input_shape"], False))
    stored, now = identity["with_fixed_draws"], found["with_fixed_draws"]
    if stored != [] and (stored is None) != (now is None):  # only one of the two samples
        return False
    return behaves_alike(identity, found, rounding_of(model))


def _test_input(shape: Sequence[int]) -> Tensor:
    image = torch.rand((1, *shape), generator=generator_for("identity"))
    if len(shape) == 3:  # large blocks, since a model for pictures makes mere grey of fine noise
        return nn.functional.interpolate(image[..., :4, :4], tuple(shape[1:]))
    return image
