"""The goals latent, perceptual and downstream."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import alma
from alma.data.image.similarity import ms_ssim
from alma.goals import Downstream, Latent, Perceptual
from alma.loading.second_models import second_model
from tests.support import Wrapped, save_pictures, table_of

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore::UserWarning")]


def halving():
    return alma.Autoencoder(Wrapped(nn.Identity(), lambda _, x: x / 2), value_range=None)


def linear(classes=3):
    torch.manual_seed(0)
    return nn.Linear(6, classes)


def rows():
    return 3 * torch.randn(40, 6, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def can_change(classifier, inputs, eps, gain, own=None):
    """A linear classifier's answer changes just if a rival's gap is within eps ‖w − w′‖₁."""
    logits = classifier(gain * inputs)
    own = logits.argmax(1) if own is None else own
    reach = gain * eps * (classifier.weight[None] - classifier.weight[own, None]).abs().sum(2)
    return (logits - logits.gather(1, own[:, None]) + reach).amax(1) > 0


def test_the_latent_of_a_linear_encoder_moves_by_its_largest_singular_value():
    torch.manual_seed(0)
    encoder = nn.Linear(6, 3)
    model = alma.Autoencoder(encoder, nn.Linear(3, 6), value_range=None)
    found = alma.attack(model, rows(), 0.5, goal=Latent(), norm="l2", steps=60)
    exact = 0.5 * torch.linalg.matrix_norm(encoder.weight.detach(), 2)
    torch.testing.assert_close(found.score, exact.expand(40), rtol=1e-3, atol=0)


@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=str)
def test_the_answers_that_change_are_exactly_those_that_can(head):
    classifier, names = linear(), ["cat", "dog", "eel"]
    goal = Downstream(nn.Sequential(classifier, head), labels=names)
    audit = alma.audit(halving(), rows(), 0.6, goal=goal, steps=200)
    result, listed = audit.results[0], table_of(audit.folder)
    exact = can_change(classifier, rows(), 0.6, 0.5)
    assert [row["succeeded"] == "1" for row in listed] == exact.tolist() and 5 < exact.sum() < 35
    clean = [names[number] for number in classifier(rows() / 2).argmax(1)]
    assert [row["clean_answer"] for row in listed] == clean
    assert [row["answer"] != row["clean_answer"] for row in listed] == exact.tolist()
    assert sum(change.inputs for change in result.answers) == exact.sum()
    assert result.without_model.succeeded == can_change(classifier, rows(), 0.6, 1).sum()
    assert audit.summary.trusted and f"{exact.sum()} of 40 answers can be changed" in repr(audit)


def test_with_labels_a_wrong_answer_is_no_win():
    classifier, truth = linear(), torch.arange(40) % 3
    found = alma.attack(halving(), rows(), 0.6, goal=Downstream(classifier, truth), steps=200)
    assert torch.equal(found.already, classifier(rows() / 2).argmax(1) != truth)
    assert torch.equal(
        found.succeeded | found.already, can_change(classifier, rows(), 0.6, 0.5, truth)
    )


@pytest.mark.parametrize("head", [nn.Identity(), nn.Sigmoid()], ids=str)
def test_one_value_stands_for_two_classes(head):
    one = linear(1)
    found = alma.attack(halving(), rows(), 0.6, goal=Downstream(nn.Sequential(one, head)), steps=30)
    assert torch.equal(found.succeeded, one(rows() / 2)[:, 0].abs() < 0.3 * one.weight.abs().sum())


def test_an_embedding_turns_as_far_as_the_ball_allows():
    """The tangent to a ball of radius r around x makes an angle of asin(r / ‖x‖) with it."""
    goal = Downstream(nn.Identity(), embedding=True)
    found = alma.attack(halving(), rows(), 1, goal=goal, norm="l2", steps=100)
    exact = 1 - (1 / rows().norm(dim=1)).asin().cos()
    torch.testing.assert_close(found.score, exact, rtol=0.01, atol=0)


def test_the_perceptual_distance_is_that_of_unit_features(vae, images):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 4, 3, 2))
    features = Wrapped(layers, lambda inner, x: [inner[0](x), inner(x)])
    found = alma.attack(vae, images[:2], goal=Perceptual(features), steps=10)
    model = alma.Autoencoder(vae).eval()
    maps = zip(features(model(found.adversarial)), features(model(images[:2])), strict=True)
    exact = sum((2 - 2 * torch.cosine_similarity(a, b)).mean((1, 2)) for a, b in maps) / 2
    torch.testing.assert_close(found.score, exact, rtol=1e-2, atol=0)
    assert (found.score > 3 * found.noise_score).all()


def test_a_classifier_that_rounds_is_seen_through():
    rounding = nn.Sequential(Wrapped(nn.Identity(), lambda _, x: (x * 50).round() / 50), linear())
    found = alma.attack(halving(), rows(), 0.6, goal=Downstream(rounding), steps=200)
    assert (found.succeeded >= can_change(linear(), rows(), 0.56, 0.5)).all()


def test_the_second_model_comes_back_as_it_went_in_and_identifies_the_run(tmp_path):
    classifier = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), linear()).train()
    before = {name: value.clone() for name, value in classifier.state_dict().items()}
    asked = {"goal": Downstream(classifier), "steps": 8, "out": tmp_path}
    alma.audit(halving(), rows(), 0.3, **asked)
    assert classifier.training and all(
        p.requires_grad and p.grad is None for p in classifier.parameters()
    )
    torch.testing.assert_close(classifier.state_dict(), before, rtol=0, atol=0)
    alma.audit(halving(), rows(), 0.3, **asked)
    classifier[2].bias.data += 1
    with pytest.raises(alma.AlmaError, match=r"second.model"):
        alma.audit(halving(), rows(), 0.3, **asked)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        (lambda: Downstream(nn.Linear(5, 3)), "failed on outputs of shape"),
        (lambda: Downstream(linear(), [0, 1]), "2 labels for 40 inputs"),
        (lambda: Downstream(linear(), [7] * 40), "'7' is no class"),
        (lambda: Downstream(linear(), ["a", "b"]), "3 classes and names none"),
        (lambda: Downstream(nn.Unflatten(1, (2, 3))), "embedding=True"),
        (lambda: Downstream(lambda outputs: outputs), "take no arguments"),
    ],
)
def test_mistakes_are_named(goal, message):
    with pytest.raises(alma.AlmaError, match=message):
        alma.attack(halving(), rows(), 0.3, goal=goal())


def saved_from_transformers(folder, kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    names = {"id2label": dict(enumerate(["cat", "<b>dog</b>", "eel"]))}
    if kind == "resnet":
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], **names
        )
        model = transformers.ResNetForImageClassification(config)
        prepared = {"image_processor_type": "ConvNextImageProcessor", "size": 40, "crop_pct": 0.8}
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.ViTConfig(
            image_size=48, patch_size=8, intermediate_size=8, **sizes, **names
        )
        model = (
            transformers.ViTModel if kind == "embedding" else transformers.ViTForImageClassification
        )(config)
        prepared = {"image_processor_type": "ViTImageProcessor", "size": 48}
    model.eval().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(prepared))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_a_classifier_of_transformers_gets_its_own_preprocessing(tmp_path, images, kind):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    model = saved_from_transformers(tmp_path, kind)
    pixels = (255 * images[:3, :, :24]).round()
    pictures = [Image.fromarray(each.byte().permute(1, 2, 0).numpy()) for each in pixels]
    theirs = model(
        **AutoImageProcessor.from_pretrained(tmp_path)(pictures, return_tensors="pt")
    ).logits
    ours = second_model(tmp_path, reads_features=False)(pixels / 255)[0]
    torch.testing.assert_close(ours, theirs, atol=0.02 * float(theirs.abs().max()), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("goal", "kind", "said"),
    [
        ("downstream", "vit", "answers"),
        ("downstream", "embedding", "cosine distance"),
        ("perceptual", "resnet", "perceptual distance"),
        ("perceptual", "vit", "perceptual distance"),
    ],
)
def test_the_command_takes_a_model_by_its_folder(cli, tmp_path, images, goal, kind, said):
    saved_from_transformers(tmp_path / "second", kind)
    data = save_pictures(images[:4], tmp_path / "photos")
    asked = ("--goal", f"{goal}:{tmp_path / 'second'}", "--steps", 12, "--out", tmp_path / "run")
    code, output, _ = cli("audit", "alma.demo:shown_model", data, "--eps", "32/255", *asked)
    page = (tmp_path / "run/report.html").read_text()
    assert code == 0 and said in output and "With no autoencoder in front" in output
    assert f"The second model is {tmp_path / 'second'}" in page and "<b>dog" not in page


def test_ms_ssim_of_flat_pictures_is_their_luminance_term():
    """Only the last scale reads luminance, with the weight 0.1333 (Wang and others, 2003)."""
    first, second = torch.full((1, 3, 176, 176), 0.5), torch.full((1, 3, 176, 176), 0.2)
    exact = ((2 * 0.5 * 0.2 + 1e-4) / (0.25 + 0.04 + 1e-4)) ** 0.1333
    assert float(ms_ssim(first, second)) == pytest.approx(exact, rel=1e-3)
    assert ms_ssim(first[..., :160], second[..., :160]) is None


def test_quality_reports_ms_ssim():
    pictures = torch.tensor(np.random.default_rng(0).uniform(0.2, 0.8, (1, 3, 176, 176))).float()
    result = alma.audit(nn.Sequential(nn.Identity()), pictures, goal="quality", steps=4).results[0]
    assert (
        math.isclose(result.mean_clean_ms_ssim, 1, abs_tol=1e-5)
        and 0.9 < result.mean_ms_ssim < 0.999
    )
