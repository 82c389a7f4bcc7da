"""Read the Lightning checkpoints that DiffAE's own training program writes."""

from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from alma.errors import AlmaError
from alma.model.weights.checkpoints import entries_under, fill
from alma.paper.zoo.diffae.diffae import DiffAE
from alma.paper.zoo.diffae.diffae_config import DiffAEConfig
from alma.paper.zoo.diffae.diffusion import TIMES, time_grid

_AVERAGED = "ema_model."
_FIXED_SETTINGS = {"T": TIMES, "beta_scheduler": "linear", "net_beatgans_attn_head": 1}
"""Settings that change the result but no shape, so that loading alone would not notice them."""


def recognises(weights: Mapping[str, Any]) -> bool:
    return f"{_AVERAGED}time_embed.time_embed.0.weight" in weights


def read(checkpoint: Mapping[str, Any], weights: Mapping[str, Any], path: Path) -> DiffAE:
    settings = checkpoint.get("hyper_parameters") or {}
    averaged = entries_under(_AVERAGED, weights)
    _refuse_unsupported(settings, averaged, path)
    side = weights["x_T"].shape[-1] if "x_T" in weights else settings["img_size"]
    model = DiffAE(_config(settings, averaged, side))
    # The latent network is a prior over codes, which reconstruction never consults.
    fill(model, {k: v for k, v in averaged.items() if not k.startswith("latent_net.")}, path)
    return model


def _refuse_unsupported(
    settings: Mapping[str, Any], weights: Mapping[str, Tensor], path: Path
) -> None:
    if not any(name.startswith("encoder.") for name in weights):
        raise AlmaError(
            f"{path} is a diffusion model without an encoder. Give an *_autoenc checkpoint."
        )
    for name, supported in _FIXED_SETTINGS.items():
        if settings.get(name, supported) != supported:
            raise AlmaError(
                f"{path} is a DiffAE with {name} = {settings[name]}, and alma builds only "
                f"{supported}. Build it yourself and give file.py:factory --weights FILE."
            )


def _config(settings: Mapping[str, Any], weights: Mapping[str, Tensor], side: int) -> DiffAEConfig:
    """Prefer shapes to the stored settings, which may be stale."""
    latent, width = weights["time_embed.time_embed.0.weight"].shape
    unet_blocks = settings.get("net_num_res_blocks", 2)
    encoder_blocks = settings.get("net_enc_num_res_blocks", 2)
    unet_multipliers, unet_attention = _levels(weights, width, unet_blocks)
    encoder = entries_under("encoder.", weights)
    encoder_multipliers, encoder_attention = _levels(encoder, width, encoder_blocks)
    return DiffAEConfig(
        (3, side, side),
        latent=latent,
        width=width,
        unet_multipliers=unet_multipliers,
        encoder_multipliers=encoder_multipliers,
        unet_attention=unet_attention,
        encoder_attention=encoder_attention,
        unet_blocks=unet_blocks,
        encoder_blocks=encoder_blocks,
        render_steps=len(time_grid(settings.get("T_eval", 20))),
    )


def _levels(
    weights: Mapping[str, Tensor], width: int, blocks: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return each level's multiplier and the levels with attention, from their first stages."""
    candidates = (f"input_blocks.{level * (max(blocks, 1) + 1) + 1}" for level in count())
    stages = list(takewhile(lambda stage: f"{stage}.0.in_layers.2.bias" in weights, candidates))
    multipliers = tuple(len(weights[f"{stage}.0.in_layers.2.bias"]) // width for stage in stages)
    attention = tuple(i for i, stage in enumerate(stages) if f"{stage}.1.qkv.weight" in weights)
    return multipliers, attention
