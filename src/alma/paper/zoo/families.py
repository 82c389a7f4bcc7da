"""The table of model families, and building a model from a name or a stored configuration."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from alma.errors import AlmaError, choose
from alma.paper.zoo import vae, vqvae
from alma.paper.zoo.base import Shape, ZooModel, spell
from alma.paper.zoo.diffae import diffae_config as diffae
from alma.paper.zoo.diffae.diffae import DiffAE
from alma.paper.zoo.nvae import nvae_config as nvae
from alma.paper.zoo.nvae.nvae import NVAE

# A family's class, its configuration, the module with its architectures, and their learning rates.
_FAMILIES: dict[str, tuple[Callable[[Any], ZooModel], Any, Any, dict[str, float]]] = {
    "beta-vae": (vae.BetaVAE, vae.VAEConfig, vae, {"small": 2e-3, "paper": 1e-4}),
    "tc-vae": (vae.TCVAE, vae.VAEConfig, vae, {"small": 2e-3, "paper": 1e-4}),
    "vq-vae": (vqvae.VQVAE, vqvae.VQVAEConfig, vqvae, {"small": 3e-3, "paper": 3e-3}),
    "nvae": (NVAE, nvae.NVAEConfig, nvae, {"small": 1e-2, "paper": 1e-3}),
    "diffae": (DiffAE, diffae.DiffAEConfig, diffae, {"small": 4e-3, "paper": 1e-4}),
}
FAMILIES = tuple(_FAMILIES)


def build(
    family: str,
    architecture: str,
    input_shape: tuple[int, ...],
    *,
    latent: int | None = None,
    beta: float | None = None,
    loss: str = "standard",
) -> ZooModel:
    """Return an untrained model. `latent` and `beta` replace the architecture's own values."""
    config = find_architecture(family, architecture)[0](_image_shape(input_shape))
    if latent is not None:
        if latent < 1:
            raise AlmaError(f"A latent of size {latent} holds nothing. Give 1 or more.")
        config = replace(config, latent=latent)
    if beta is not None:
        if not any(field.name == "beta" for field in fields(config)):
            raise AlmaError(f"The loss of a {family} model has no beta. Omit it.")
        if not 0 <= beta < math.inf:
            raise AlmaError(f"beta is a weight and cannot be {beta}. Give 0 or more.")
        config = replace(config, beta=beta)
    choose("loss", loss, vae.LOSSES)
    if loss != "standard":
        if not isinstance(config, vae.VAEConfig):
            raise AlmaError(f"The ALMA authors trained no {family} model. Omit --loss.")
        if family == "tc-vae" and beta is not None:
            raise AlmaError("The authors' loss for a TC-VAE has fixed weights. Omit --beta.")
        config = replace(config, loss=loss)
    return _FAMILIES[family][0](config)


def rebuild(family: str, stored: Mapping[str, Any]) -> ZooModel:
    """Return an untrained model from a configuration that has been through JSON."""
    choose("family", family, FAMILIES)
    model, config, *_ = _FAMILIES[family]
    values = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
    return model(config(**values))


def find_architecture(family: str, architecture: str) -> tuple[Callable[[Shape], Any], float]:
    """Return the function that configures it for a shape, and its learning rate."""
    choose("family", family, FAMILIES)
    *_, module, rates = _FAMILIES[family]
    choose("architecture", architecture, rates)
    return module.small_config if architecture == "small" else module.paper_config, rates[
        architecture
    ]


def _image_shape(shape: tuple[int, ...]) -> Shape:
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise AlmaError(
            f"These models take grey or RGB images, not data of shape {spell(tuple(shape))}. "
            "Give channels×height×width with 1 or 3 channels."
        )
    return (shape[0], shape[1], shape[2])
