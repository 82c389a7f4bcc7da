"""A tiny config for each autoencoder class of diffusers."""

_PLAIN = {"block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 2}
_DOWN, _UP = ["DownEncoderBlock2D"] * 2, ["UpDecoderBlock2D"] * 2
_SD = _PLAIN | {"down_block_types": _DOWN, "up_block_types": _UP}
_FOUR = _PLAIN | {"block_out_channels": [8] * 4, "latent_channels": 4}
_WAN = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1}
_HUNYUAN = {"block_out_channels": [32] * 3, "layers_per_block": 1, "latent_channels": 4}
_HUNYUAN |= {"spatial_compression_ratio": 4}
_LTX = {"latent_channels": 4, "block_out_channels": [8] * 4, "layers_per_block": [1] * 5}
_LTX |= {"patch_size": 1}
_H3 = _PLAIN | {"block_out_channels": [8] * 6, "decoder_num_layers": 1}
_H3 |= {"decoder_num_attention_heads": 1, "decoder_attention_head_dim": 48}

PICTURES = {
    "AsymmetricAutoencoderKL": {
        "down_block_types": _DOWN, "up_block_types": _UP, "norm_num_groups": 2,
        "down_block_out_channels": [8, 8], "up_block_out_channels": [8, 8],
    },
    "AutoencoderDC": {
        "latent_channels": 4,
        **{f"{half}_block_out_channels": [8, 8] for half in ("encoder", "decoder")},
        **{f"{half}_layers_per_block": [1, 1] for half in ("encoder", "decoder")},
        **{f"{half}_qkv_multiscales": [(), ()] for half in ("encoder", "decoder")},
    },
    "AutoencoderKL": _SD,
    "AutoencoderKLCogVideoX": _FOUR,
    "AutoencoderKLCosmos": {
        "latent_channels": 4, "num_layers": 1,
        "encoder_block_out_channels": [8] * 4, "decode_block_out_channels": [8] * 4,
    },
    "AutoencoderKLFlux2": _SD | {"latent_channels": 4},
    "AutoencoderKLHunyuanImage": _HUNYUAN | {
        "in_channels": 3, "out_channels": 3, "sample_size": 32,
    },
    "AutoencoderKLHunyuanImageRefiner": _HUNYUAN,
    "AutoencoderKLHunyuanVideo": _FOUR,
    "AutoencoderKLHunyuanVideo15": _HUNYUAN,
    "AutoencoderKLKVAE": {
        "channels": 32, "num_enc_blocks": 1, "num_dec_blocks": 1, "ch_mult": (1, 1),
    },
    "AutoencoderKLKVAEVideo": {"ch": 32, "ch_mult": (1, 1, 1), "num_res_blocks": 1},
    "AutoencoderKLLTX2Video": _LTX | {
        "block_out_channels": [16] * 4,
        "decoder_block_out_channels": [16, 32, 64], "decoder_layers_per_block": [1] * 4,
    },
    "AutoencoderKLLTXVideo": _LTX | {
        "decoder_block_out_channels": [8] * 4, "decoder_layers_per_block": [1] * 5,
    },
    "AutoencoderKLMagvit": _FOUR,
    "AutoencoderKLMiniMaxH3Image": _H3,
    "AutoencoderKLMochi": {
        "encoder_block_out_channels": [32] * 4, "decoder_block_out_channels": [32] * 4,
        "layers_per_block": [1] * 5,
    },
    "AutoencoderKLPH3Image": _H3,
    "AutoencoderKLPImageOSS": _H3,
    "AutoencoderKLQwenImage": _WAN,
    "AutoencoderKLQwenImage21": _WAN | {"decoder_base_dim": 4},
    "AutoencoderKLTemporalDecoder": {
        "down_block_types": _DOWN, "block_out_channels": [32, 32], "layers_per_block": 2,
    },
    "AutoencoderKLWan": _WAN,
    "AutoencoderRAE": {
        "encoder_hidden_size": 64, "encoder_patch_size": 8, "encoder_num_hidden_layers": 1,
        "decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 16,
        "decoder_num_attention_heads": 2, "patch_size": 8, "encoder_input_size": 32,
    },
    "AutoencoderTiny": {
        **{f"{half}_block_out_channels": [8, 8] for half in ("encoder", "decoder")},
        **{f"num_{half}_blocks": [1, 1] for half in ("encoder", "decoder")},
    },
    "AutoencoderVidTok": {"ch": 8, "ch_mult": [1, 1, 1, 1], "num_res_blocks": 1},
    "ConsistencyDecoderVAE": {
        "encoder_down_block_types": _DOWN,
        "decoder_down_block_types": ["ResnetDownsampleBlock2D"] * 2,
        "decoder_up_block_types": ["ResnetUpsampleBlock2D"] * 2,
        **{f"{half}_block_out_channels": [8, 8] for half in ("encoder", "decoder")},
        **{f"{half}_layers_per_block": 1 for half in ("encoder", "decoder")},
        **{f"{half}_norm_num_groups": 2 for half in ("encoder", "decoder")},
    },
    "Kandinsky6SRVAE": {
        "latent_channels": 4, "layers_per_block": 1,
        "encoder_block_out_channels": [8] * 5, "decoder_block_out_channels": [8] * 5,
    },
    "VQModel": _SD,
}  # fmt: skip

SOUNDS = {
    "AutoencoderKLKVAEAudio": {
        "encoder_dim": 2, "encoder_rates": [2, 3], "latent_dim": 16, "codebook_dim": 4,
        "decoder_dim": 8, "decoder_rates": [3, 2], "attn_num_heads": 2,
    },
    "AutoencoderKLMiniMaxH3Audio": {
        "encoder_dim": 2, "encoder_rates": (2, 4), "latent_dim": 16, "latent_channels": 4,
        "num_attention_heads": 2, "decoder_dim": 16, "decoder_rates": (2, 2, 2),
        "decoder_kernel_sizes": (4, 4, 4), "resblock_kernel_sizes": (3,),
        "resblock_dilation_sizes": ((1,),),
    },
    "AutoencoderOobleck": {
        "encoder_hidden_size": 8, "downsampling_ratios": [2, 4], "channel_multiples": [1, 2],
        "decoder_channels": 4, "decoder_input_channels": 4,
    },
    "AutoencoderSAME": {
        "patch_size": 4, "encoder_channels": 16, "encoder_c_mults": (4,), "encoder_strides": (2,),
        "encoder_transformer_depths": (1,), "latent_dim": 4,
    },
    "Cosmos3AVAEAudioTokenizer": {
        "vocoder_input_dim": 4, "dec_dim": 4, "dec_c_mults": (1, 2), "dec_strides": (2, 4),
        "enc_dim": 4, "enc_num_blocks": 1, "enc_n_fft": 8, "enc_hop_length": 2,
        "enc_latent_dim": 8, "enc_c_mults": (1, 2), "enc_strides": (2, 2),
    },
    "LongCatAudioDiTVae": {
        "channels": 4, "c_mults": [1, 2], "strides": [2, 4], "latent_dim": 4,
        "encoder_latent_dim": 8, "downsampling_ratio": 8,
    },
}  # fmt: skip

SPECTROGRAMS = {
    "AutoencoderKLLTX2Audio": {
        "base_channels": 8,
        "ch_mult": (1, 1, 1),
        "num_res_blocks": 1,
        "mel_bins": 8,
    },
}

VIDEOS = {"AutoencoderKLMiniMaxH3": _H3}

REFUSED = {
    "AutoencoderKLMiniMaxH3": (_H3, "decodes clips, and no single picture"),
    "AutoencoderKLAllegro": (_FOUR, "tiles of a video.*24 frames"),
    "MMAudioVAE": (
        {"mel_bins": 8, "latent_channels": 4, "hidden_channels": 8},
        "reads a waveform and writes a spectrogram",
    ),
    "RFD4ProteinaAutoencoder": (
        {"atom37_mask": [[True] * 37] * 4, "allowed_residue_types": [[True] * 4] * 7,
         "n_residue_types": 4, "nlayers": 1, "token_dim": 24, "nheads": 2, "dim_cond": 8,
         "pair_repr_dim": 8},
        "ca_coors_nm.*padding_mask",
    ),
}  # fmt: skip
