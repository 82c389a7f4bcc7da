"""A Stable Diffusion VAE in one file, by itself or inside a whole checkpoint."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from alma.errors import AlmaError, first_line
from alma.loading.adapters.libraries import exported
from alma.loading.adapters.objects import adapt
from alma.loading.adapters.repository import Repository
from alma.model import Autoencoder
from alma.model.restore import seeded
from alma.model.weights.checkpoints import MALFORMED, entries_under, fill

_PREFIXES = ("", "first_stage_model.", "vae.")
_LEVEL = r"encoder\.(?:down|down_blocks)\.(\d+)\.(?:block|resnets)\.(\d+)\.conv2\.bias"
_GROUPS = 32


def read_vae(weights: Mapping[str, Any], path: Path) -> Autoencoder | None:
    """Return the VAE among these weights, if there is one."""
    own, config = _vae_part(weights), {}
    if own or any(name.startswith("decoder.") for name in weights):
        with suppress(AlmaError):  # the file beside it may be anyone's
            config = Repository(str(path.parent), is_folder=True).read("config.json") or {}
    named = "_class_name" in config
    if own is None and not named:
        return None
    kind = exported("diffusers", str(config["_class_name"]) if named else "AutoencoderKL")
    try:
        with seeded(0):
            config = config if named else _config_for(own or {})
            vae = kind.from_config(config).eval()
        if own and "encoder.norm_out.weight" in own:  # the names of the original code
            convert = exported("diffusers.loaders.single_file_utils", "convert_ldm_vae_checkpoint")
            own = convert(own, vae.config)
    except MALFORMED as error:
        raise AlmaError(
            f"{path} looks like a VAE of diffusers, but cannot be built ({first_line(error)}). "
            "Build it in a function, with the library's from_single_file, and give file.py:factory."
        ) from error
    state = dict(own or weights)
    getattr(vae, "_fix_state_dict_keys_on_load", dict)(state)  # the old names of attention layers
    fill(vae, state, path)
    wrapped = adapt(vae)
    if named or wrapped is None:
        return wrapped
    wrapped.described("Its architecture was read from the shapes of its weights.")
    if (groups := config["norm_num_groups"]) == _GROUPS:
        return wrapped
    return wrapped.described(
        warnings=[
            f"The weights do not say how many groups the model normalises by, and {groups} were "
            f"assumed. To settle it, put its config.json beside {path.name}."
        ]
    )


def _vae_part(weights: Mapping[str, Any]) -> dict[str, Any] | None:
    for prefix in _PREFIXES:
        own = entries_under(prefix, weights)
        first = own.get("encoder.conv_in.weight")
        if _levels(own) and getattr(first, "ndim", 0) == 4 and "decoder.conv_in.weight" in own:
            return own
    return None


def _levels(weights: Mapping[str, Any]) -> dict[tuple[int, int], int]:
    """Map each level and block of the encoder to its width."""
    found = (re.fullmatch(_LEVEL, name) for name in weights)
    return {(int(m[1]), int(m[2])): len(weights[m[0]]) for m in found if m}


def _config_for(weights: Mapping[str, Any]) -> dict[str, Any]:
    levels = _levels(weights)
    widths = [width for (_, block), width in sorted(levels.items()) if block == 0]
    return {
        "in_channels": weights["encoder.conv_in.weight"].shape[1],
        "out_channels": len(weights["decoder.conv_out.weight"]),
        "latent_channels": weights["decoder.conv_in.weight"].shape[1],
        "block_out_channels": widths,
        "layers_per_block": 1 + max(block for _, block in levels),
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "norm_num_groups": math.gcd(_GROUPS, *widths),
        "use_quant_conv": "quant_conv.weight" in weights,
        "use_post_quant_conv": "post_quant_conv.weight" in weights,
        "mid_block_add_attention": any(re.search(r"\.att(n_1|entions)\.", k) for k in weights),
        "sample_size": 256,
    }
