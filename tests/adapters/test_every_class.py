"""Each autoencoder class of diffusers is audited in its true range, or refused with the reason."""

import inspect

import pytest
import torch

import alma
from alma.loading.adapters import adapt
from tests.adapters.every_class import PICTURES, REFUSED, SOUNDS, SPECTROGRAMS, VIDEOS

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore")

# From each class's documentation and its pipeline. All others take [-1, 1].
_IMAGENET = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
_CENTRE_AND_WIDTH = {
    "AutoencoderKLMiniMaxH3": _IMAGENET,
    "AutoencoderKLMiniMaxH3Image": _IMAGENET,
    "AutoencoderKLPH3Image": _IMAGENET,
    "AutoencoderKLPImageOSS": _IMAGENET,
    "AutoencoderRAE": (torch.zeros(1), torch.ones(1)),
}
_SIDES = dict.fromkeys(_CENTRE_AND_WIDTH, 32)


def built(kind, config):
    if not hasattr(diffusers, kind):
        pytest.skip(f"this release of diffusers has no {kind}")
    model = getattr(diffusers, kind)(**config).eval()
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # some start as a constant function
            torch.nn.init.normal_(weight, std=0.1)
    return model


def by_the_library(vae, inputs, as_video=False):
    centre, width = _CENTRE_AND_WIDTH.get(type(vae).__name__, (torch.tensor([0.5]),) * 2)
    given = inputs[:, :, None] if as_video else inputs
    centre, width = (t.reshape(-1, *[1] * (given.ndim - 2)) for t in (centre, width))
    torch.manual_seed(0)
    output = vae((given - centre) / width).sample * width + centre
    return output[:, :, 0] if as_video else output


def test_no_class_is_left_out():
    exported = (getattr(diffusers.models, name) for name in dir(diffusers.models))
    autoencoders = {
        kind.__name__
        for kind in filter(inspect.isclass, exported)
        if ".autoencoders." in kind.__module__ and hasattr(kind, "encode")
    }
    assert len(autoencoders) > 10
    assert autoencoders <= {*PICTURES, *SOUNDS, *SPECTROGRAMS, *VIDEOS, *REFUSED}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PICTURES)
@torch.no_grad()
def test_a_picture_model_is_attacked_in_its_true_range(kind):
    vae, side = built(kind, PICTURES[kind]), _SIDES.get(kind, 16)
    image = torch.rand(1, 4 if kind == "AutoencoderKLQwenImage21" else 3, side, side)
    model = adapt(vae)
    clean = by_the_library(vae, image, model.module.is_for_video)
    torch.manual_seed(0)
    torch.testing.assert_close(model(image), clean, atol=1e-4, rtol=1e-4)
    result = alma.attack(vae, image, steps=1, objective="output")
    assert result.damage > 0
    if not any(blocker.kind == "random" for blocker in result.blockers):
        change = by_the_library(vae, result.adversarial, model.module.is_for_video) - clean
        assert result.damage.item() == pytest.approx(change.norm().item(), rel=1e-2)


@pytest.mark.parametrize("kind", VIDEOS)
@torch.no_grad()
def test_a_model_for_clips_alone_reconstructs_them_in_its_true_range(kind):
    vae, video = built(kind, VIDEOS[kind]), torch.rand(1, 3, 22, 32, 32)
    torch.testing.assert_close(adapt(vae)(video), by_the_library(vae, video), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOUNDS | SPECTROGRAMS)
@torch.no_grad()
def test_a_sound_model_is_attacked_on_raw_values(kind):
    vae = built(kind, (SOUNDS | SPECTROGRAMS)[kind])
    about = adapt(vae).about
    shape = (2, 9, 8) if kind in SPECTROGRAMS else (about.audio_channels, 96)
    sound = torch.rand(1, *shape) - 0.5
    result = alma.attack(vae, sound, 0.01, steps=1, objective="output")
    assert result.damage > 0
    if not any(blocker.kind == "random" for blocker in result.blockers):
        change = vae(result.adversarial).sample - vae(sound).sample
        assert result.damage.item() == pytest.approx(change.norm().item(), rel=1e-2)
    if kind in SOUNDS:
        assert about.sample_rate == vae.config.get("sampling_rate", vae.config.get("sample_rate"))
        assert adapt(vae)(sound[..., :91]).shape == (1, shape[0], 91)


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_cannot_reconstruct_pictures_says_why(kind):
    config, reason = REFUSED[kind]
    with pytest.raises(alma.AlmaError, match=reason):
        alma.attack(built(kind, config), torch.rand(1, 3, 32, 32), steps=1)
