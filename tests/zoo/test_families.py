"""What an audit may assume of every model in the zoo."""

import json
from dataclasses import asdict

import pytest
import torch

from alma.errors import AlmaError
from alma.model.restore import seeded
from alma.paper.zoo.families import FAMILIES, build, rebuild
from tests.zoo.support import assert_within, pictures, random_model, recording, shapes


def quick_model(family, shape=(3, 8, 8)):
    model = random_model(family, shape)
    if family == "diffae":
        model.configure(inversion_steps=2, render_steps=2)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (3, 4, 12)])
def test_reconstruction_is_a_repeatable_image_of_the_same_shape(family, shape):
    model, images = quick_model(family, shape), pictures(2, shape[0], shape[1:])
    output = model(images)
    assert output.shape == images.shape
    assert 0 <= output.min() < output.max() <= 1
    assert torch.equal(model(images), output)


@pytest.mark.parametrize("family", FAMILIES)
def test_neither_batch_nor_memory_layout_changes_a_reconstruction(family):
    model, images = quick_model(family), pictures(3)
    together = model(images.contiguous(memory_format=torch.channels_last))
    assert_within(together[:1], model(images[:1]), 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_named_modules_fire_once_in_order_and_carry_a_gradient(family):
    model, images = quick_model(family), pictures(2).requires_grad_()
    for names in filter(None, [model.latent_names(), model.layer_names()]):
        with recording(model, names) as calls:
            model(images)
        assert [name for name, _ in calls] == names
        assert torch.autograd.grad(calls[-1][1].sum(), images)[0].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_configuration_survives_json(family):
    model = random_model(family)
    copy = rebuild(family, json.loads(json.dumps(asdict(model.config))))
    assert (copy.family, copy.config, shapes(copy)) == (family, model.config, shapes(model))


@pytest.mark.parametrize("family", FAMILIES)
def test_latent_size_is_honoured(family):
    model = build(family, "small", (3, 8, 8), latent=7).eval()
    with recording(model, model.latent_names()) as calls:
        model(pictures(1))
    assert {output.shape[1] for _, output in calls} == {7}


@pytest.mark.parametrize("family", ["beta-vae", "tc-vae", "nvae"])
def test_sampling_follows_the_global_generator(family):
    model, outputs = random_model(family), []
    model.configure(sample=True)
    for seed in (1, 1, 2):
        with seeded(seed):
            outputs.append(model(pictures(2)))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("gan", "small", (3, 8, 8)), {}, "Choose from: beta-vae, tc-vae, vq-vae, nvae, diffae"),
        (("nvae", "huge", (3, 8, 8)), {}, "small, paper"),
        (("nvae", "small", (3, 30, 32)), {}, "multiples of 4, not 30×32"),
        (("beta-vae", "paper", (1, 28, 28)), {}, "3×64×64 images, not 1×28×28"),
        (("vq-vae", "paper", (3, 64, 64)), {}, "no VQ-VAE"),
        (("diffae", "small", (4, 8, 8)), {}, "1 or 3 channels"),
        (("diffae", "small", (3, 8, 8)), {"beta": 2.0}, "no beta"),
        (("tc-vae", "small", (3, 8, 8)), {"beta": float("nan")}, "0 or more"),
        (("tc-vae", "small", (3, 8, 8)), {"latent": 0}, "1 or more"),
    ],
)
def test_impossible_models_are_refused(arguments, keywords, message):
    with pytest.raises(AlmaError, match=message):
        build(*arguments, **keywords)


@pytest.mark.parametrize("family", FAMILIES)
def test_images_of_another_size_are_refused(family):
    with pytest.raises(AlmaError, match="3×8×8 images, not a 1×3×16×16"):
        random_model(family)(pictures(1, side=16))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("vq-vae", {"sample": True}, "no option 'sample'"),
        ("nvae", {"render_steps": 5}, "Choose from sample"),
        ("beta-vae", {"sample": "no"}, "True or False"),
        ("diffae", {"render_steps": 37}, "37 even steps"),
        ("diffae", {"inversion_steps": 2.5}, "whole number"),
    ],
)
def test_unsuitable_options_are_refused(family, options, message):
    with pytest.raises(AlmaError, match=message):
        random_model(family).configure(**options)
