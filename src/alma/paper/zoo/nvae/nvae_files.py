"""Reading the checkpoints that NVAE's own training program writes."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alma.errors import AlmaError
from alma.model.weights.checkpoints import fill
from alma.paper.zoo.nvae.nvae import NVAE
from alma.paper.zoo.nvae.nvae_config import NVAEConfig

_LATER_SETTINGS = {"num_mixture_dec": 10, "ada_groups": False, "min_groups_per_scale": 1}
"""What files that are older than these settings were trained with."""


def recognises(weights: Mapping[str, Any]) -> bool:
    return "prior_ftr0" in weights and "stem.log_weight_norm" in weights


def read(checkpoint: Mapping[str, Any], weights: Mapping[str, Any], path: Path) -> NVAE:
    args = checkpoint.get("args")
    if not isinstance(args, argparse.Namespace):
        raise AlmaError(
            f"{path} has NVAE weights without their settings ('args'). "
            "Give the whole checkpoint that NVAE's training wrote."
        )
    settings = _LATER_SETTINGS | vars(args)
    config = _config(settings, weights)
    _refuse_unsupported(settings, config, path)
    model = NVAE(config)
    # Despite their name, these entries merely repeat the weight beside them.
    fill(model, {k: v for k, v in weights.items() if not k.endswith(".weight_normalized")}, path)
    return model


def _config(settings: Mapping[str, Any], weights: Mapping[str, Any]) -> NVAEConfig:
    groups = [settings["num_groups_per_scale"]]
    for _ in range(settings["num_latent_scales"] - 1):
        halved = max(settings["min_groups_per_scale"], groups[-1] // 2)
        groups.append(halved if settings["ada_groups"] else groups[-1])
    # Shapes give the image size for any data set, also one whose name we do not know.
    shrinkage = 2 ** (settings["num_preprocess_blocks"] + len(groups) - 1)
    _, height, width = weights["prior_ftr0"].shape
    return NVAEConfig(
        (weights["stem.weight"].shape[1], height * shrinkage, width * shrinkage),
        groups=tuple(groups),
        latent=settings["num_latent_per_group"],
        flows=settings["num_nf"],
        encoder_width=settings["num_channels_enc"],
        decoder_width=settings["num_channels_dec"],
        encoder_cells=settings["num_cell_per_cond_enc"],
        decoder_cells=settings["num_cell_per_cond_dec"],
        outer_blocks=settings["num_preprocess_blocks"],
        preprocess_cells=settings["num_preprocess_cells"],
        postprocess_cells=settings["num_postprocess_cells"],
        squeeze_excite=settings["use_se"],
        residual_posterior=settings["res_dist"],
        mixtures=settings["num_mixture_dec"],
        bits=settings["num_x_bits"],
    )


def _refuse_unsupported(settings: Mapping[str, Any], config: NVAEConfig, path: Path) -> None:
    unsupported = {
        f"{settings['arch_instance']} cells": settings["arch_instance"] != "res_mbconv",
        "a single latent group": config.groups == (1,),
        "a Gaussian output": config.mixtures == 1 and config.input_shape[0] == 3,
        "unequal pre- and post-processing": settings["num_postprocess_blocks"]
        != config.outer_blocks,
    }
    for feature, present in unsupported.items():
        if present:
            raise AlmaError(
                f"{path} is an NVAE with {feature}, which alma does not build. "
                "Build it yourself and give file.py:factory --weights FILE."
            )
