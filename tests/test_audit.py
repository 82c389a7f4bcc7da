"""Audits: the checks on the verdict, and the run folder."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torch import nn

import alma
from alma.data.image.pixels import decode
from alma.report.pages import write_report
from tests import models
from tests.support import ROOT, Wrapped, damage_of, damages_in, summary_of, table_of

EPS = 8 / 255


def failed(audit):
    return {check.name for result in audit.results for check in result.checks if not check.passed}


@pytest.mark.slow
def test_the_stored_figures_are_those_of_the_stored_perturbations(vae, images, tmp_path):
    audit = alma.audit(vae, images, [EPS, 2 / 255], effort="quick")
    report = audit.save(tmp_path / "run").read_text()
    summary, row = summary_of(tmp_path / "run"), table_of(tmp_path / "run")[0]
    delta = load_file(tmp_path / "run/perturbations/00-000000000.safetensors")["perturbation"]
    damage = damage_of(vae, images, images + delta)
    assert summary["format"] == 2 and summary["trusted"] and not summary["warnings"]
    assert [(r["eps"], r["images"]) for r in summary["results"]] == [(EPS, 4), (2 / 255, 4)]
    assert summary["results"][0]["mean_damage"] == pytest.approx(damage.mean().item(), rel=1e-4)
    before, after = (vae(x)[0].detach().numpy() for x in (images, images + delta))
    expected = {
        "damage": damage[0].item(),
        "amplification": (damage[0] / delta[0].norm()).item(),
        "input_error": math.dist((images + delta)[0].flatten(), after.flatten()),
        "psnr": peak_signal_noise_ratio(before, after, data_range=1),
        "ssim": structural_similarity(before, after, data_range=1, channel_axis=0),
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "lower bound" in report and "cannot be trusted" not in report


@pytest.mark.slow
def test_a_blocked_model_is_trusted_only_with_repairs(images, tmp_path):
    repaired = alma.audit(models.codec(), images, EPS, steps=120)
    assert not failed(repaired)
    assert "round in the model’s forward (models.py:" in repaired.save(tmp_path / "a").read_text()
    blind = alma.audit(models.codec(), images, EPS, steps=120, objective="output", repairs=False)
    assert {"gradient", "gradient_free", "default_attack"} <= failed(blind)
    report = blind.save(tmp_path / "b").read_text()
    assert "cannot be trusted" in report and "probably understated" in report
    assert summary_of(tmp_path / "b")["trusted"] is False


@pytest.mark.slow
def test_an_attack_cut_short_is_said_not_to_have_converged(vae, images):
    assert "converged" in failed(alma.audit(vae, images, EPS, steps=1))


def test_a_model_that_nothing_moves_is_not_called_robust(images):
    audit = alma.audit(
        Wrapped(nn.Identity(), lambda inner, x: 0 * inner(x) + 0.5), images, EPS, steps=5
    )
    assert {"beats_noise", "grows_with_eps", "gradient"} <= failed(audit)


@pytest.mark.slow
def test_noise_that_cannot_be_seeded_is_reported(images):
    fresh = np.random.default_rng(0)
    model = models.Altered(lambda z: z + torch.from_numpy(fresh.normal(size=z.shape)).float())
    assert "gradient" in failed(alma.audit(model, images, EPS, steps=2))


@pytest.mark.slow
def test_nan_is_counted_and_never_averaged_away(images, tmp_path):
    images[2] = 0.895
    images[2, :, ::2] = 0.91
    report = alma.audit(models.nan_on_bright(), images, EPS, steps=3).save(tmp_path / "run")
    (result,) = summary_of(tmp_path / "run")["results"]
    assert (result["non_finite"], result["mean_damage"]) == (1, None)
    assert damages_in(tmp_path / "run").isnan().tolist() == [False, False, True, False]
    assert "NaN or infinity for 1 of 4" in report.read_text()


@pytest.mark.slow
def test_a_model_given_the_wrong_range_is_not_trusted(vae, images):
    audit = alma.audit(alma.Autoencoder(vae, value_range=(-3, 0)), images, EPS, steps=2)
    assert "reconstructs" in failed(audit)


@pytest.mark.slow
def test_an_encoder_only_verdict_is_checked_against_the_whole_model():
    # The encoder stretches a direction that the decoder all but ignores.
    encoder, decoder = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    encoder.weight.data, decoder.weight.data = (
        torch.diag(torch.tensor([9.0, 1])),
        torch.diag(torch.tensor([0.01, 1])),
    )
    model = alma.Autoencoder(encoder, decoder, value_range=None)
    audit = alma.audit(
        model, torch.randn(4, 2), 0.1, norm="l2", objective="latent", encoder_only=True, steps=20
    )
    assert "default_attack" in failed(audit) and "encoder alone" in audit.summary.warnings[0]


@pytest.mark.slow
def test_a_chosen_method_is_not_trusted_if_it_only_just_misses_a_threshold():
    # The latent's attack does 0.099 and the default one 0.1, which is within the checks' margin.
    encoder, decoder = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    encoder.weight.data = torch.diag(torch.tensor([2.0, 1]))
    decoder.weight.data = torch.diag(torch.tensor([0.495, 1]))
    model = alma.Autoencoder(encoder, decoder, value_range=None)
    weak = {"norm": "l2", "objective": "latent", "encoder_only": True, "steps": 200}
    assert "default_attack" not in failed(alma.audit(model, torch.randn(4, 2), 0.1, **weak))
    audit = alma.audit(model, torch.randn(4, 2), 0.1, threshold=0.0991, **weak)
    assert audit.results[0].succeeded == 0 and "default_attack" in failed(audit)


def test_a_model_that_mixes_its_batch_is_doubted_and_a_mask_read_as_black_gets_a_warning(images):
    model = models.Altered(lambda z: z - z.mean(0) / 2 + torch.arange(len(z)).sum())
    summary = alma.audit(model, (images > 0.5).byte(), EPS, steps=1).summary
    failed = [check.detail for check in summary.headline.checks if not check.passed]
    assert "others in its batch" in " ".join(failed) and "almost black" in summary.warnings[0]


@pytest.mark.slow
def test_a_universal_audit_reports_only_held_out_images(vae, crops, tmp_path):
    alma.audit(vae, crops[:12], EPS, universal=True, effort="quick", out=tmp_path)
    stored = load_file(tmp_path / "perturbations/00-universal.safetensors")
    scored = [int(row["index"]) for row in table_of(tmp_path)]
    assert sorted(scored + stored["fitted_to"].tolist()) == list(range(12))
    attacked = (crops[scored] + stored["perturbation"]).clamp(0, 1)
    torch.testing.assert_close(damages_in(tmp_path), damage_of(vae, crops[scored], attacked))


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("linf", 1 / 255), ("l2", 0.5)])
def test_png_files_are_within_budget_and_scored_as_files(vae, images, tmp_path, norm, eps):
    audit = alma.audit(vae, images, eps, norm=norm, steps=8, export_png=True, out=tmp_path)
    clean, attacked = (
        torch.cat([decode(path) for path in sorted((tmp_path / f"png/00-{side}").iterdir())])
        for side in ("original", "attacked")
    )
    assert (clean - images).abs().max() <= 0.5 / 255 + 1e-7
    sizes = (attacked - clean).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert (sizes <= eps + 1e-7).all() and (sizes > 0.85 * eps).all()
    expected = damage_of(vae, clean, attacked).mean().item()
    assert audit.results[0].mean_png_damage == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_an_eps_under_one_grey_level_says_so(vae, images, tmp_path):
    audit = alma.audit(vae, images, 0.002, steps=2, export_png=True, out=tmp_path)
    assert "grey level" in audit.summary.warnings[0] and not (tmp_path / "png").exists()


@pytest.mark.slow
def test_another_run_or_other_files_are_never_overwritten_unasked(vae, images, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(alma.AlmaError, match="did not write"):
        alma.audit(vae, images, EPS, steps=2, out=tmp_path)
    alma.audit(models.Altered(), images, [EPS, 0.01], steps=2, out=tmp_path, overwrite=True)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for model, data, steps, what in [
        (vae, images, 2, "model"),
        (models.Altered(), images.flip(0), 2, "data"),
        (models.Altered(), images, 3, "steps"),
        (models.codec(), images, 2, "model output"),  # the same weights, but other code
    ]:
        with pytest.raises(alma.AlmaError, match=rf"another {what}\)"):
            alma.audit(model, data, [EPS, 0.01], steps=steps, out=tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    alma.audit(vae, images, EPS, steps=2, out=tmp_path, overwrite=True)
    assert (tmp_path / "thesis.txt").read_text() == "mine"
    assert len(list((tmp_path / "perturbations").iterdir())) == 1


@pytest.mark.slow
def test_the_report_does_not_grow_with_the_data(tmp_path):
    model = alma.Autoencoder(models.detector(), value_range=None)
    sizes = [
        alma.audit(model, torch.randn(count, 40), 0.1, steps=2)
        .save(tmp_path / str(count))
        .stat()
        .st_size
        for count in (20, 3000)
    ]
    assert sizes[1] < 1.2 * sizes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample", sorted((ROOT / "tests" / "samples").glob("*-format-*")), ids=lambda p: p.name
)
def test_a_kept_run_of_each_format_still_gives_its_report(sample, tmp_path):
    run = shutil.copytree(sample, tmp_path / "run")
    assert 'id="verdict"' in write_report(run).read_text()
    (run / "summary.json").write_text(json.dumps(summary_of(run) | {"format": 99}))
    with pytest.raises(alma.AlmaError, match="Upgrade alma"):
        write_report(run)
