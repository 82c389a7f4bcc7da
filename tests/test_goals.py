"""Quality, rate, targets and the user's own goal, each scored again without alma."""

import io
import math

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import nn

import alma
from alma.data import DataOptions, open_samples
from alma.data.samples import fit
from alma.goals import Quality, Rate, Target
from tests import models
from tests.support import MODELS, Wrapped, save_pictures, summary_of, table_of

EPS = 8 / 255


def test_quality_is_the_psnr_against_the_original(vae, images):
    result = alma.attack(vae, images, goal=Quality(threshold=15), steps=20)
    with torch.no_grad():
        pairs = zip(images.numpy(), vae(result.adversarial).numpy(), strict=True)
    psnr = [peak_signal_noise_ratio(x, y, data_range=1) for x, y in pairs]
    assert result.score.tolist() == pytest.approx(psnr, abs=1e-3)
    assert (result.score < result.clean_score - 1).all()
    assert torch.equal(result.succeeded, (result.score <= 15) & (result.clean_score > 15))


def test_quality_compares_with_the_input_before_through_and_reports_ssim(images):
    options = {"goal": "quality", "through": lambda x: x / 2, "steps": 10}
    (result,) = alma.audit(nn.Identity(), images, **options).results
    psnr = [peak_signal_noise_ratio(x, x / 2, data_range=1) for x in images.numpy()]
    ssim = [structural_similarity(x, x / 2, data_range=1, channel_axis=0) for x in images.numpy()]
    assert result.mean_clean_score == pytest.approx(np.mean(psnr), abs=1e-3)
    assert result.mean_clean_ssim == pytest.approx(np.mean(ssim), abs=1e-4)


def bright_costs_bits(returned):
    """A model whose every value costs as many bits as it is bright."""
    return Wrapped(nn.Identity(), lambda inner, x: returned(inner(x), 2**-x))


@pytest.mark.parametrize(
    ("returned", "goal"),
    [
        (lambda y, p: {"x_hat": y, "likelihoods": p}, Rate()),
        (lambda y, p: {"x_hat": y, "likelihoods": {"y": p[:, :1], "z": p[:, 1:]}}, Rate()),
        (lambda y, p: (y, {"likelihoods": [p.flatten(1)]}), Rate()),
        (lambda y, p: (y, p.log().flatten(1)), Rate(lambda returned: returned[1].exp())),
    ],
)
def test_the_rate_is_bits_per_pixel_and_reaches_its_optimum(images, returned, goal):
    result = alma.attack(bright_costs_bits(returned), images, goal=goal, steps=20)
    torch.testing.assert_close(result.clean_score, 3 * images.mean((1, 2, 3)))
    best = 3 * (images + EPS).clamp(max=1).mean((1, 2, 3))
    torch.testing.assert_close(result.score, best, rtol=0, atol=1e-3)


@pytest.mark.parametrize("each", [False, True])
def test_a_target_is_approached_as_far_as_eps_allows(images, each):
    target = images.roll(1, 0) if each else torch.rand(3, 48, 64)
    wanted = target if each else fit(target[None], (32, 32))
    result = alma.attack(nn.Identity(), images, goal=Target(target), batch_size=3)
    best = ((images - wanted).abs() - EPS).clamp(min=0).flatten(1).norm(dim=1)
    torch.testing.assert_close(result.score, best, rtol=2e-3, atol=0)


@pytest.mark.parametrize("universal", [False, True])
def test_the_search_for_a_latent_target_never_runs_the_decoder(images, universal):
    encoder, decoder = nn.Conv2d(3, 4, 4, 4), nn.ConvTranspose2d(4, 3, 4, 4)
    with_gradient = []
    decoder.register_forward_pre_hook(lambda _, args: with_gradient.append(args[0].requires_grad))
    goal, model = Target(images[0].flip(1), at="latent"), alma.Autoencoder(encoder, decoder)
    result = alma.attack(model, images, goal=goal, steps=100, universal=universal)
    distance = (encoder(result.adversarial) - encoder(images[:1].flip(2))).flatten(1).norm(dim=1)
    torch.testing.assert_close(result.score, distance)
    assert result.score.mean() < result.clean_score.mean()
    assert len(with_gradient) < 30 and not any(with_gradient)


def test_a_random_model_gives_the_target_the_same_draws(images):
    noisy = Wrapped(nn.Identity(), lambda inner, x: inner(x) + torch.randn_like(x))
    assert alma.attack(noisy, images, goal=Target(images), steps=4).clean_score.max() < 1e-4


def test_another_target_is_another_run(vae, images, tmp_path):
    alma.audit(vae, images, goal=Target(images[0]), steps=2, out=tmp_path)
    with pytest.raises(alma.AlmaError, match="another target"):
        alma.audit(vae, images, goal=Target(images[1]), steps=2, out=tmp_path)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ("rate", "needs likelihoods"),
        (Rate(lambda output: output.log()), "between 0 and 1"),
        ("tokens", "needs discrete codes"),
        ("tokens:absent", "no submodule"),
        ("hide", "threshold"),
        ("speed", "Give one of"),
        (Target(torch.rand(3, 3, 32, 32)), "3 targets for 4 inputs"),
        (lambda model, x, clean: model(x).mean(), "one value per input"),
        (lambda model, x, clean: (-model(x)).flatten(1).mean(1).log(), "NaN"),
        (lambda model, x, clean: torch.tensor([y.mean().item() for y in model(x)]), "no gradient"),
        (lambda model, x, clean: torch.tensor(model(x).numpy().mean((1, 2, 3))), "gradient"),
        (lambda x: x, "model, attacked, clean"),
    ],
)
def test_a_goal_that_does_not_fit_says_so_before_any_work(vae, images, tmp_path, goal, message):
    with pytest.raises(alma.AlmaError, match=message):
        alma.audit(vae, images, goal=goal, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_goal_from_a_file_gets_a_threshold_and_a_comparison(cli, photos, tmp_path):
    (tmp_path / "aims.py").write_text(
        "def red(model, x, clean): return model(x)[:, 0].mean((1, 2))"
    )
    given = [f"{MODELS}:codec", photos, "--goal", f"{tmp_path / 'aims.py'}:red", "--limit", 4]
    given += ["--threshold", 0.6, "--steps", 10]
    assert cli("audit", *given, "--out", tmp_path / "audit")[0] == 0
    rows = [(float(r["clean_score"]), float(r["score"])) for r in table_of(tmp_path / "audit")]
    assert all(after > before for before, after in rows)
    crossed = sum(before <= 0.6 < after for before, after in rows)
    assert summary_of(tmp_path / "audit")["results"][0]["succeeded"] == crossed
    grid = ["--objectives", "latent,auto", "--distances", "l2", "--modes", "per-image"]
    assert "default does the most" in cli("compare", *given, *grid, "--out", tmp_path / "both")[1]
    latent, default = summary_of(tmp_path / "both")["results"]
    asked = {"goal": f"{tmp_path / 'aims.py'}:red", "threshold": 0.5, "steps": 10}
    alone = alma.attack(
        alma.load(given[0]), open_samples(photos, DataOptions()).take(range(4)), **asked
    )
    assert default["mean_score"] == pytest.approx(float(alone.score.mean()), rel=1e-4)
    assert default["mean_score"] <= np.mean(rows, 0)[1] + 1e-6  # an audit keeps what checks find
    assert latent["mean_score"] < default["mean_score"]


@pytest.mark.slow
def test_protected_copies_keep_their_size_and_their_score_after_jpeg(cli, crops, tmp_path):
    sizes = {"wide.png": (37, 61), "tall.jpg": (50, 33), "square.png": (32, 32)}
    pictures = [fit(crops[[9 * n]], size)[0] for n, size in enumerate(sizes.values())]
    save_pictures(pictures, tmp_path / "photos", list(sizes))
    target = save_pictures(crops[[50]], tmp_path / "target") / "000.png"
    command = ["attack", f"{MODELS}:convolutional", tmp_path / "photos", "--size", "own"]
    command += ["--goal", f"target-latent:{target}", "--through", "jpeg:75", "--steps", 20]
    assert cli(*command, "--out", tmp_path / "run")[0] == 0

    def read(file):
        return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)[None] / 255

    encoder = models.convolutional().module.encoder
    for row in table_of(tmp_path / "run"):
        copy = (tmp_path / "run/copies/00" / row["name"]).with_suffix(".png")
        change = read(copy) - read(tmp_path / "photos" / row["name"])
        assert change.shape[2:] == sizes[row["name"]] and 0 < change.abs().max() <= EPS + 1e-6
        Image.open(copy).save(saved := io.BytesIO(), "JPEG", quality=75)
        latents = encoder(read(saved)), encoder(fit(read(target), sizes[row["name"]]))
        assert float(row["score"]) == pytest.approx(torch.dist(*latents).item(), rel=1e-4)
        assert float(row["score"]) < float(row["clean_score"])


def test_pictures_of_mixed_sizes_come_back_as_a_list(crops, tmp_path):
    folder = save_pictures([fit(crops[:1], size)[0] for size in ((21, 30), (18, 19))], tmp_path)
    model = nn.Sequential(nn.AvgPool2d(4), nn.Upsample(scale_factor=4))
    result = alma.attack(model, folder, steps=20)
    assert [tuple(x.shape) for x in result.adversarial] == [(3, 21, 30), (3, 18, 19)]
    brightening = [EPS * math.sqrt(x.numel()) for x in result.adversarial]
    assert result.damage.tolist() == pytest.approx(brightening, rel=0.1)


@pytest.mark.slow
def test_a_function_is_not_taken_for_the_goal_whose_name_it_has():
    def hide(model, attacked, clean):
        return -(model(attacked) - attacked).square().mean(1)

    model = alma.Autoencoder(torch.nn.Sequential(torch.nn.Linear(4, 4)), value_range=None)
    assert alma.audit(model, torch.randn(2, 4), 0.1, goal=hide, steps=1).results[0].goal == "hide()"
