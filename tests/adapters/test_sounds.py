"""The audio codecs of transformers, as objects and as folders."""

import numpy as np
import pytest
import soundfile
import torch

import alma
from alma.loading.adapters import adapt
from tests.support import summary_of

transformers = pytest.importorskip("transformers")

_SEANET = {"num_filters": 4, "hidden_size": 8, "upsampling_ratios": [3, 2], "codebook_size": 16}
_SEANET |= {"sampling_rate": 600}
_CONFIGS = {
    "Encodec": _SEANET | {"target_bandwidths": [0.4, 0.8], "num_lstm_layers": 1},
    "Dac": {
        "encoder_hidden_size": 2, "downsampling_ratios": [2, 3], "decoder_hidden_size": 8,
        "n_codebooks": 2, "codebook_size": 16, "codebook_dim": 2, "sampling_rate": 600,
    },
    "Mimi": _SEANET | {
        "codebook_dim": 4, "vector_quantization_hidden_dimension": 4,
        "num_quantizers": 2, "upsample_groups": 8, "num_hidden_layers": 1, "intermediate_size": 8,
        "num_attention_heads": 2, "num_key_value_heads": 2,
    },
}  # fmt: skip


def codec_of(name):
    config = getattr(transformers, f"{name}Config")(**_CONFIGS[name])
    codec = getattr(transformers, f"{name}Model")(config).eval()
    for key, value in codec.state_dict().items():
        if key.endswith((".embed", ".embed_sum", "codebook.weight")):  # they start out all alike
            value.normal_(std=0.3)
    if name == "Encodec":  # codes among which the encoder's outputs really fall
        latents = codec.encoder(torch.rand(1, 1, 96) - 0.5)[0].T
        codec.quantizer.layers[0].codebook.embed.copy_(latents.detach())
    return codec


@pytest.mark.parametrize("name", _CONFIGS)
@torch.no_grad()
def test_a_folder_reconstructs_a_sound_of_any_length_as_the_library_does(name, tmp_path):
    codec, sound = codec_of(name), torch.rand(2, 1, 96) - 0.5
    codec.save_pretrained(tmp_path)
    model = alma.load(tmp_path)
    assert (model.value_range, model.about.sample_rate, model.about.audio_channels) == (
        None,
        600,
        1,
    )
    expected = codec(sound).audio_values.reshape(2, 1, -1)
    torch.testing.assert_close(model(sound)[..., : expected.shape[-1]], expected)
    assert model(sound[..., :91]).shape == (2, 1, 91)


@torch.no_grad()
def test_encodec_takes_its_bandwidth_as_an_argument():
    codec, sound = codec_of("Encodec"), torch.rand(1, 1, 96) - 0.5
    output, returned = adapt(codec).changed(arguments={"bandwidth": 0.8}).run(sound)
    assert returned["audio_codes"].shape[2] == 2
    torch.testing.assert_close(output, codec(sound, bandwidth=0.8).audio_values)


@pytest.mark.slow
def test_a_folder_of_wav_files_is_audited_with_one_command(cli, tmp_path):
    codec_of("Encodec").save_pretrained(tmp_path / "codec")
    (tmp_path / "sounds").mkdir()
    for pitch in (2, 3):  # in stereo and at twice the model's rate
        wave = 0.5 * np.sin(np.arange(240) / pitch)
        soundfile.write(tmp_path / f"sounds/{pitch}.wav", np.stack([wave, wave], 1), 1200)
    places = (tmp_path / "codec", tmp_path / "sounds", "--out", tmp_path / "run")
    code, _, errors = cli("audit", *places, "--eps", "0.05", "--steps", "3")
    assert code == 0, errors
    summary = summary_of(tmp_path / "run")
    assert summary["input_shape"] == [1, 120]
    assert summary["results"][0]["mean_damage"] > 0
