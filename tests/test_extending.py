"""A goal and a threat from outside the package, and the public signatures."""

import inspect
import math
import subprocess
import sys
import typing
from dataclasses import replace

import pytest
import torch
from torch import nn

import alma
from alma.gradients import rules
from alma.notes import Caution, Conversion
from alma.report.note_sentences import SENTENCES
from tests import models
from tests.support import ROOT, summary_of

pytestmark = pytest.mark.usefixtures("undrawn")

EPS = 8 / 255


class Darken(alma.goals.Goal):
    """Its scores are negative, and lower is worse."""

    name, quantity, unit, higher_is_worse = "darken", "brightness", "dB", False

    def score(self, attacked, clean):
        return 20 * attacked.output.flatten(1).mean(1).log10()


class Grey(alma.threats.Threat):
    """All channels of a pixel move together."""

    def direction(self, gradient):
        return gradient.sum(1, keepdim=True).expand_as(gradient)

    def project(self, change, low, high):
        grey = change.mean(1, keepdim=True)
        return grey.clamp(low.amax(1, True), high.amin(1, True)).expand_as(change)


def test_a_new_goal_and_threat_reach_the_optimum_of_a_linear_model():
    model, images = nn.Conv2d(3, 3, 3, padding=1), 0.25 + torch.rand(4, 3, 8, 8) / 2
    nn.init.constant_(model.bias, 3)
    slope = torch.autograd.functional.jacobian(lambda x: model(x).mean(), images[:1])
    best = model(images).mean((1, 2, 3)) - EPS * slope.sum(1).abs().sum()
    result = alma.attack(model, images, EPS, goal=Darken(), threat=Grey)
    torch.testing.assert_close(result.score, 20 * best.log10())
    assert result.perturbation.std(1).max() < 1e-7 and result.succeeded is None


@pytest.mark.slow
@pytest.mark.parametrize("universal", [False, True])
def test_they_get_the_repairs_the_checks_and_a_report(crops, tmp_path, universal):
    images = crops[:: 4 if universal else 16]  # on two held-out images, any change wins by luck
    options = {"goal": Darken(), "threat": Grey, "universal": universal}
    audit = alma.audit(models.codec(), images, EPS, steps=120, out=tmp_path, **options)
    (result,) = summary_of(tmp_path)["results"]
    clean = 20 * models.codec()(images[1::2] if universal else images).mean((1, 2, 3)).log10()
    assert (result["goal"], result["blockers"][0]["operation"]) == ("darken", "round")
    assert result["mean_clean_score"] == pytest.approx(clean.mean().item(), rel=1e-5)
    assert result["mean_score"] < result["mean_noise_score"] - 0.2
    assert audit.summary.trusted, result["checks"]
    assert len(result["checks"]) == 8
    assert "takes the mean brightness from -" in (tmp_path / "report.html").read_text()
    with pytest.raises(alma.AlmaError, match="another goal"):
        alma.audit(models.codec(), images, EPS, steps=120, out=tmp_path, universal=universal)


def test_the_checks_catch_a_weak_attack_on_a_new_goal(images):
    audit = alma.audit(models.codec(), images, EPS, goal=Darken(), steps=40, repairs=False)
    assert {"gradient", "default_attack"} <= {
        c.name for c in audit.results[0].checks if not c.passed
    }


def test_a_function_is_a_goal_like_any_other(images):
    def moved(model, attacked, clean):
        return model(attacked).sub_(model(clean)).flatten(1).norm(dim=1)

    own, usual = (
        alma.attack(models.codec(), images, EPS, steps=30, goal=goal)
        for goal in (moved, alma.goals.Damage())
    )
    torch.testing.assert_close(own.score, own.damage)
    assert own.score.mean().item() == pytest.approx(usual.mean_damage, rel=0.03)
    assert not own.clean_score.any()


RELEASED_KEYWORDS = {
    alma.attack: "norm objective distance universal effort steps optimizer repairs encoder_only "
    "weighting estimator kappa_cap precision seed batch_size size layout progress",
    alma.audit: "out overwrite export_png batch_size size layout progress",
    alma.conditioning: "estimator kappa_cap size layout progress",
    alma.defend: "norm method places max_psnr_drop perturbations steps seed out overwrite effort "
    "size layout progress",
}


@pytest.mark.parametrize("function", RELEASED_KEYWORDS)
def test_signatures_list_every_released_keyword_and_take_no_misspelt_one(function, vae, images):
    assert set(RELEASED_KEYWORDS[function].split()) <= inspect.signature(function).parameters.keys()
    with pytest.raises(TypeError, match="sead"):
        function(vae, images, sead=1)


OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
]


@pytest.mark.slow
@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=["cuda", "windows", "posix"])
@pytest.mark.parametrize(
    ("part", "name", "middle"),
    [
        ("surrogate", "round", lambda z: torch.round(4 * z) / 4),
        ("follow", "where", lambda z: torch.where(z > 0, 1.0, -1.0)),
    ],
    ids=["entering", "following"],
)
def test_memory_that_runs_out_in_a_repair_halves_the_batch_or_fails(
    crops, monkeypatch, error, part, name, middle
):
    rule = rules.rule_for(name)
    stand_in, most = getattr(rule, part), math.inf

    def limited(*args):
        if any(isinstance(arg, torch.Tensor) and len(arg) > most for arg in args):
            raise error
        return stand_in(*args)

    monkeypatch.setitem(rules.BY_NAME, name, replace(rule, **{part: limited}))
    expected = alma.attack(models.Altered(middle), crops[:8], steps=5, batch_size=4).damage
    most = 4
    assert torch.equal(alma.attack(models.Altered(middle), crops[:8], steps=5).damage, expected)
    most = 0
    with pytest.raises(alma.AlmaError, match="out of memory"):
        alma.attack(models.Altered(middle), crops[:8], steps=5)


@pytest.mark.parametrize(
    "function",
    [alma.attack, alma.audit, alma.conditioning, alma.defend, alma.prove, alma.Adversary],
)
def test_a_type_checker_sees_the_keywords_that_a_function_takes(function):
    written = inspect.unwrap(function.__init__ if inspect.isclass(function) else function)
    named = inspect.signature(written).parameters
    (keywords,) = typing.get_args(named["options"].annotation)
    seen = {*named, *typing.get_type_hints(keywords)} - {"self", "options"}
    assert seen == set(inspect.signature(function).parameters)


@pytest.mark.slow
def test_mypy_rejects_a_misspelt_keyword(tmp_path):
    lines = ["import alma, torch", "model, x = torch.nn.Identity(), torch.ones(1, 3)"]
    lines += ["alma.attack(model, x, steps=3).damage.mean()", "alma.attack(model, x, stepz=3)"]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600).stdout
    assert 'use.py:4: error: Unexpected keyword argument "stepz"' in said and "1 error" in said


def test_every_kind_of_note_has_a_sentence():
    assert set(SENTENCES) == {*Caution, *Conversion}
