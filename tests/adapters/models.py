"""Small random instances of the libraries' real classes."""

import pytest
import torch

SIDE = 16
_HALVES = {
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "block_out_channels": [8, 8],
    "norm_num_groups": 2,
    "sample_size": SIDE,
}
_CONFIGS = {
    "AutoencoderKL": _HALVES,
    "VQModel": _HALVES | {"num_vq_embeddings": 32},
    "AutoencoderTiny": {
        "encoder_block_out_channels": [8, 8],
        "decoder_block_out_channels": [8, 8],
        "num_encoder_blocks": [1, 1],
        "num_decoder_blocks": [1, 1],
    },
}
DIFFUSERS_CLASSES = list(_CONFIGS)


def pictures(count=2, height=SIDE, width=SIDE):
    return torch.rand(count, 3, height, width, generator=torch.Generator().manual_seed(1))


def diffusers_model(kind, **changes):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**_CONFIGS[kind] | changes).eval()
    with torch.no_grad():
        if kind == "VQModel":  # as initialised, the codes are all but equal
            model.quantize.embedding.weight.normal_(std=0.3)
        if kind == "AutoencoderTiny":  # as initialised, the signal fades to less than one byte
            for weight in (p for p in model.parameters() if p.ndim == 4):
                torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
    return model


def mae_model(**changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {f"decoder_{name}": size for name, size in sizes.items()}
    sizes |= {"image_size": SIDE, "patch_size": 4, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**sizes | changes)).eval()
    torch.nn.init.normal_(model.decoder.decoder_pos_embed)  # else all hidden patches are alike
    return model
