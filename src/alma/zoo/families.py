"""The table of model families, and building a model from a name or a stored configuration."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from alma.errors import AlmaError
from alma.zoo import vae, vqvae
from alma.zoo.base import Shape, ZooModel, spell
from alma.zoo.diffae import config as diffae
from alma.zoo.diffae.model import DiffAE
from alma.zoo.nvae import config as nvae
from alma.zoo.nvae.model import NVAE

ARCHITECTURES = ("small", "paper")


@dataclass(frozen=True)
class Architecture:
    config_for: Callable[[Shape], Any]
    learning_rate: float


@dataclass(frozen=True)
class _Family:
    model: Callable[[Any], ZooModel]
    config: Callable[..., Any]
    small: Architecture
    paper: Architecture


_SMALL_VAE = Architecture(vae.small_config, 2e-3)
_PAPER_VAE = Architecture(vae.paper_config, 1e-4)
_FAMILIES = {
    "beta-vae": _Family(vae.BetaVAE, vae.VAEConfig, _SMALL_VAE, _PAPER_VAE),
    "tc-vae": _Family(vae.TCVAE, vae.VAEConfig, _SMALL_VAE, _PAPER_VAE),
    "vq-vae": _Family(
        vqvae.VQVAE,
        vqvae.VQVAEConfig,
        Architecture(vqvae.small_config, 3e-3),
        Architecture(vqvae.paper_config, 3e-3),
    ),
    "nvae": _Family(
        NVAE,
        nvae.NVAEConfig,
        Architecture(nvae.small_config, 1e-2),
        Architecture(nvae.paper_config, 1e-3),
    ),
    "diffae": _Family(
        DiffAE,
        diffae.DiffAEConfig,
        Architecture(diffae.small_config, 4e-3),
        Architecture(diffae.paper_config, 1e-4),
    ),
}
FAMILIES = tuple(_FAMILIES)


def build(
    family: str,
    architecture: str,
    input_shape: tuple[int, ...],
    *,
    latent: int | None = None,
    beta: float | None = None,
) -> ZooModel:
    """Return an untrained model. `latent` and `beta` replace the architecture's own values."""
    config = find_architecture(family, architecture).config_for(_image_shape(input_shape))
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
    return _find_family(family).model(config)


def rebuild(family: str, stored: Mapping[str, Any]) -> ZooModel:
    """Return an untrained model from a configuration that has been through JSON."""
    found = _find_family(family)
    values = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
    return found.model(found.config(**values))


def find_architecture(family: str, architecture: str) -> Architecture:
    found = _find_family(family)
    if architecture not in ARCHITECTURES:
        raise AlmaError(f"There is no architecture {architecture!r}. Choose small or paper.")
    return found.small if architecture == "small" else found.paper


def _find_family(family: str) -> _Family:
    if family not in _FAMILIES:
        raise AlmaError(f"There is no family {family!r}. Choose from {', '.join(FAMILIES)}.")
    return _FAMILIES[family]


def _image_shape(shape: tuple[int, ...]) -> Shape:
    if len(shape) != 3 or shape[0] not in (1, 3) or min(shape) < 1:
        raise AlmaError(
            f"These models take grey or RGB images, not data of shape {spell(tuple(shape))}. "
            "Give channels×height×width with 1 or 3 channels."
        )
    return (shape[0], shape[1], shape[2])
