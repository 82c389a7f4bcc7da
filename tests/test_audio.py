"""WAV and FLAC files, at the model's rate and with its channels."""

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file
from torch import nn

import alma
from alma.data import DataOptions, open_samples
from alma.loading.fit_data import samples_for
from tests.support import notes_of, summary_of


def tone(rate, seconds=0.1, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def opened(source, **options):
    samples = open_samples(source, DataOptions(**options))
    return samples.take(range(len(samples))).numpy(), " ".join(notes_of(samples))


def codec(rate, channels):
    model = alma.Autoencoder(nn.Conv1d(channels, channels, 1), value_range=None)
    return model.described(sample_rate=rate, audio_channels=channels)


@pytest.mark.parametrize(
    ("name", "subtype", "bits"),
    [
        ("a.wav", "PCM_U8", 8),
        ("A.WAV", "PCM_16", 16),
        ("a.wav", "PCM_24", 24),
        ("a.wav", "PCM_32", 24),
        ("a.wav", "FLOAT", 24),
        ("a.wav", "ULAW", 6),
        ("é.flac", "PCM_16", 16),
        ("a.flac", "PCM_24", 24),
    ],
)
def test_every_encoding_gives_the_wave(tmp_path, name, subtype, bits):
    soundfile.write(tmp_path / name, tone(8000), 8000, subtype)
    for source in (tmp_path, tmp_path / name):
        values, notes = opened(source)
        assert values.shape == (1, 1, 800) and not notes
        assert abs(values - tone(8000)).max() <= 2.0 ** (1 - bits)


@pytest.mark.parametrize("channels", [1, 2])
def test_clips_get_the_models_rate_and_channels(tmp_path, channels):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    # 20 kHz cannot be kept at 24 kHz, and must not fold down to 4 kHz.
    shrill = tone(44100) + tone(44100, pitch=20000) / 2
    soundfile.write(tmp_path / "b.flac", np.stack([shrill, 0 * shrill], 1), 44100)
    (tmp_path / "cover.jpg").touch()
    samples = samples_for(codec(24000, channels), tmp_path, DataOptions())
    assert samples.shape == (channels, 2400) and samples.sample_rate == 24000
    gains = np.array([[1], [0.5]] if channels == 1 else [[1, 1], [1, 0]])
    error = samples.take([0, 1]).numpy() - gains[..., None] * tone(24000)
    assert abs(error[..., 50:-50]).max() < 0.003
    assert any("Channels" in n and "left out" in n for n in notes_of(samples)) == (channels == 1)


def test_clips_are_cut_or_filled_to_one_length_and_that_is_said(tmp_path):
    soundfile.write(tmp_path / "long.wav", tone(8000, 0.2), 8000, "FLOAT")
    soundfile.write(tmp_path / "short.wav", tone(8000), 8000, "FLOAT")
    values, notes = opened(tmp_path)
    assert np.allclose(values, tone(8000)) and "800 samples" in notes
    assert "left out of: long.wav" in notes and "short" not in notes
    values, notes = opened(tmp_path, size=1600)
    assert np.allclose(values[0], tone(8000, 0.2)) and not values[1, 0, 800:].any()
    assert "Silence" in notes and "short.wav" in notes and "left out" not in notes


@pytest.mark.parametrize("fault", ["cut.wav", "cut.flac", "text.wav", "empty.wav", "loud.wav"])
def test_a_bad_clip_is_named_or_skipped(tmp_path, fault):
    soundfile.write(tmp_path / "good.wav", tone(8000, 1), 8000)
    path, scale = tmp_path / fault, 32767 if fault == "loud.wav" else 1
    wave = scale * tone(8000, 0 if fault == "empty.wav" else 1)
    soundfile.write(path, wave, 8000, "FLOAT" if scale > 1 else None)
    if fault.startswith(("cut", "text")):
        path.write_bytes(path.read_bytes()[:2000] if "cut" in fault else b"no sound")
    with pytest.raises(alma.AlmaError, match=f"{fault}.*--skip-unreadable"):
        opened(tmp_path)
    values, notes = opened(tmp_path, skip_unreadable=True)
    assert values.shape == (1, 1, 8000) and f"left out: {fault}" in notes


def test_a_wav_file_from_a_pipe_is_read_to_its_end(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    content = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "a.wav").write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert np.allclose(opened(tmp_path)[0], tone(8000), atol=1e-4)


def test_a_users_own_model_is_attacked_below_zero_too(cli, tmp_path):
    soundfile.write(tmp_path / "a.wav", -abs(tone(8000)), 8000)
    (tmp_path / "m.py").write_text(
        "import torch\ndef make():\n    model = torch.nn.Conv1d(1, 1, 1)\n"
        "    model.weight.data.fill_(1), model.bias.data.zero_()\n    return model"
    )
    options = ("--sample-rate", 4000, "--eps", 0.01, "--steps", 10, "--out", tmp_path / "run")
    assert cli("audit", f"{tmp_path}/m.py:make", tmp_path / "a.wav", *options)[0] == 0
    summary = summary_of(tmp_path / "run")
    assert summary["sample_rate"] == 4000
    assert summary["results"][0]["mean_damage"] == pytest.approx(0.01 * 400**0.5, rel=1e-3)


def test_bounds_narrow_a_sounds_full_scale_and_eps_stays_within_it(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    model = codec(8000, 1)
    attacked = alma.attack(model, tmp_path, 1, bounds=(-5, 0.6), steps=40).adversarial
    assert attacked.min() >= -1 and attacked.max() == pytest.approx(0.6)
    with pytest.raises(alma.AlmaError, match=r"sound's full scale.* 30/32768"):
        alma.attack(model.module, tmp_path, 30)


@pytest.mark.slow
def test_a_folder_is_audited_through_encodec_with_one_command(cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.EncodecConfig(
        sampling_rate=8000, hidden_size=8, num_filters=2, upsampling_ratios=[4, 2],
        codebook_size=16, num_lstm_layers=1, target_bandwidths=[8.0],
    )  # fmt: skip
    model = transformers.EncodecModel(config).eval()
    clean = torch.tensor(tone(8000, 0.02), dtype=torch.float32)[None, None]
    for layer in model.quantizer.layers:  # a new codebook is all zeros
        layer.codebook.embed.copy_(model.encoder(clean)[0].T[:16].detach())
    model.save_pretrained(tmp_path / "encodec")
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips" / "a.wav", tone(8000, 0.02), 8000)
    soundfile.write(tmp_path / "clips" / "b.wav", np.stack([tone(44100)] * 2, 1), 44100)
    options = ("--eps", 0.05, "--steps", 10, "--out", tmp_path / "run")
    code, said, _ = cli("audit", tmp_path / "encodec", tmp_path / "clips", *options)
    assert code == 0 and "left out of: b.wav" in said
    summary = summary_of(tmp_path / "run")
    assert summary["sample_rate"] == 8000 and summary["input_shape"] == [1, 160]
    examples = load_file(tmp_path / "run" / "examples.safetensors")
    assert (examples["attacked"] - examples["original"]).abs().max() <= 0.05 + 1e-7
    with torch.no_grad():
        before, after = (model(examples[side]).audio_values for side in ("original", "attacked"))
    damage = (after - before).flatten(1).norm(dim=1)
    assert damage.min() > 0
    assert summary["results"][0]["mean_damage"] == pytest.approx(float(damage.mean()), rel=1e-3)
