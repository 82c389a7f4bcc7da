import json

import pytest
import torch
from PIL import Image

import alma
from alma.loading.adapters import adapt
from alma.model import Wanted, traced
from tests.adapters.models import DIFFUSERS_CLASSES, diffusers_model, pictures

every_class = pytest.mark.parametrize("kind", DIFFUSERS_CLASSES)


def library_output(vae, images):
    return (vae(2 * images - 1).sample + 1) / 2


@pytest.mark.slow
@every_class
def test_objects_and_folders_reconstruct_as_the_library_does(kind, tmp_path):
    vae, images = diffusers_model(kind), pictures()
    vae.save_pretrained(tmp_path)
    for model in (adapt(vae), alma.load(tmp_path)):
        torch.testing.assert_close(model(images), library_output(vae, images))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in DIFFUSERS_CLASSES),
        ("AutoencoderKL", {"use_quant_conv": False, "use_post_quant_conv": False}),
        ("VQModel", {"norm_type": "spatial", "block_out_channels": [32, 32]}),
    ],
)
def test_the_latent_is_what_encode_returns(kind, changes):
    vae, images = diffusers_model(kind, **changes), pictures()
    encoded = vae.encode(2 * images - 1)
    expected = encoded.latent_dist.mean if kind == "AutoencoderKL" else encoded.latents
    with traced(adapt(vae), images) as tracer:
        (latent,) = tracer.trace(images, Wanted(output=False), [0, 1]).latents
    torch.testing.assert_close(latent, expected)


@pytest.mark.slow
@every_class
def test_memory_savers_change_nothing_and_are_given_back(kind):
    vae, images = diffusers_model(kind), pictures(height=32, width=32)
    plain = alma.attack(vae, images, objective="alma", steps=2)
    vae.use_tiling = vae.use_slicing = True
    vae.encoder.gradient_checkpointing = True
    saving = alma.attack(vae, images, objective="alma", steps=2)
    assert torch.equal(saving.adversarial, plain.adversarial)
    adapt(vae)(images)
    assert vae.use_tiling and vae.use_slicing and vae.encoder.gradient_checkpointing
    assert not any(module._forward_pre_hooks for module in vae.modules())


def test_tiling_is_given_back_after_an_error():
    vae = diffusers_model("AutoencoderKL")
    vae.enable_tiling()
    with pytest.raises(RuntimeError, match="channels"):
        adapt(vae)(pictures()[:, :2])
    assert vae.use_tiling


def test_the_byte_rounding_of_tiny_is_named_and_repaired():
    vae, images = diffusers_model("AutoencoderTiny"), pictures()
    result = alma.attack(vae, images, steps=20, objective="output")
    assert any(b.repaired and "autoencoder_tiny.py" in b.source for b in result.blockers)
    assert (result.damage > 2 * result.noise_damage).all()
    change = library_output(vae, result.adversarial) - library_output(vae, images)
    torch.testing.assert_close(result.damage.float(), change.flatten(1).norm(dim=1))


@pytest.mark.slow
def test_the_quantiser_of_vq_is_named_and_repaired():
    result = alma.attack(diffusers_model("VQModel"), pictures(), 2 / 255, steps=100)
    assert any(b.repaired and b.module == "vae.quantize" for b in result.blockers)
    assert (result.damage > 2 * result.noise_damage).all()


def test_kl_has_no_blocker_and_draws_nothing():
    result = alma.attack(diffusers_model("AutoencoderKL"), pictures(), steps=10)
    assert result.blockers == ()
    assert (result.damage > 2 * result.noise_damage).all()


def test_a_subclass_keeps_its_own_forward():
    vae, images = diffusers_model("AutoencoderKL"), pictures()
    expected = 1 - library_output(vae, images)

    class Negative(type(vae)):
        def forward(self, sample):
            return -super().forward(sample).sample

    vae.__class__ = Negative
    torch.testing.assert_close(adapt(vae)(images), expected)


def test_a_namesake_from_elsewhere_is_not_adapted():
    class AutoencoderKL(torch.nn.Identity):
        pass

    assert adapt(AutoencoderKL()) is None


def test_sides_that_the_model_cannot_halve_are_refused():
    with pytest.raises(alma.AlmaError, match=r"15×16.*multiples of 2"):
        alma.attack(diffusers_model("AutoencoderKL"), pictures(height=15))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nominal", "size", "expected"),
    [(16, None, (16, 16)), ([1024, 32], None, (256, 8)), (16, 8, (8, 8))],
)
def test_files_take_the_nominal_size_up_to_256_unless_told(nominal, size, expected, tmp_path):
    Image.new("L", (21, 35), 90).save(tmp_path / "a.png")
    vae = diffusers_model("AutoencoderKL", sample_size=nominal)
    result = alma.attack(vae, tmp_path, steps=1, size=size)
    assert result.adversarial.shape == (1, 3, *expected)


@pytest.mark.slow
def test_an_audit_reports_what_the_adapter_assumed(tmp_path):
    vae = diffusers_model("AutoencoderTiny")
    vae.enable_tiling()
    alma.audit(vae, pictures(height=8, width=8), steps=4).save(tmp_path / "run")
    (result,) = json.loads((tmp_path / "run/summary.json").read_text())["results"]
    assert result["mean_damage"] > 0
    report = (tmp_path / "run/report.html").read_text()
    assert "rounds the latent to bytes" in report
    assert "tiling was off" in report
