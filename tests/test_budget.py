"""A budget covers all that a search spends. Work is counted from outside, in the model's layers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import alma
from alma.model.crops import tiles
from alma.search.race import most_candidates, rounds_for
from benchmarks import unseen
from benchmarks.bottlenecks import FAMILIES, Bottlenecked
from benchmarks.work import allowed, counted
from tests import traps
from tests.support import Wrapped, damage_of, damages_in

pytestmark = pytest.mark.usefixtures("undrawn")

EPS = 8 / 255
MODELS = {
    "smooth": lambda vae: vae,
    "rounding": lambda _: Bottlenecked(next(iter(FAMILIES["rounding"].spellings.values()))),
    "a branch": lambda vae: Wrapped(vae, traps.gain_by_if),
    "a ripple": lambda vae: Wrapped(vae, traps.unseen_ripple),
}


@given(st.floats(1, 1e5), st.integers(1, 16))
def test_the_rounds_spend_the_budget_and_end_with_one_candidate(budget, candidates):
    rounds = rounds_for(budget, candidates)
    assert sum(count * steps for count, steps in rounds) == pytest.approx(budget)
    assert (rounds[0].candidates, rounds[-1].candidates) == (candidates, 1)
    assert all(steps > 0 for _, steps in rounds)


@given(st.floats(1, 1e5), st.floats(1, 100))
def test_rivals_enter_only_where_each_gets_a_whole_first_climb(budget, shortest):
    first = rounds_for(budget, most_candidates(budget, shortest))[0]
    assert first.candidates == 1 or first.steps >= 0.999 * shortest


@pytest.mark.slow
@pytest.mark.parametrize("steps", [40, 120])
@pytest.mark.parametrize("name", MODELS)
def test_an_attack_spends_its_steps_and_no_more(vae, crops, name, steps):
    model, images = MODELS[name](vae), crops[::8]
    work = counted(model, images, lambda: alma.attack(model, images, EPS, steps=steps))[1]
    assert 0.75 * steps <= work <= allowed(steps)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "steps"), [(1, 20), (2, 20), (2, 30), (4, 10)])
def test_a_short_attack_on_few_pictures_keeps_to_its_steps(count, steps):
    model, images = unseen.trained("diffusers_vae"), unseen.crops(count, 64)
    work = counted(model, images, lambda: alma.attack(model, images, EPS, steps=steps))[1]
    assert work <= allowed(steps)


@pytest.mark.slow
def test_a_quick_audit_costs_little_more_than_its_steps():
    model, images = unseen.trained("diffusers_vae"), unseen.crops(8, 64)
    work = counted(model, images, lambda: alma.audit(model, images, EPS, effort="quick"))[1]
    assert work <= 1.6 * 40


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_audit_stores_what_an_attack_finds(vae, images, name, tmp_path):
    model = MODELS[name](vae)
    alma.audit(model, images, EPS, steps=40, out=tmp_path)
    expected = alma.attack(model, images, EPS, steps=40).damage
    torch.testing.assert_close(damages_in(tmp_path), expected, rtol=1e-4, atol=0)


def blurring():
    layer = nn.Conv2d(3, 3, 3, padding=1, groups=3, bias=False)
    nn.init.constant_(layer.weight, 1 / 9)
    return nn.Sequential(layer, nn.Identity())


@pytest.mark.filterwarnings("ignore:The model reconstructs")
def test_a_step_that_only_whole_pictures_take_is_not_missed_on_a_crop():
    def forward(blur, pictures):
        return (32 * blur(pictures)).round() / 32 if pictures.shape[-1] > 32 else blur(pictures)

    result = alma.attack(Wrapped(blurring(), forward), unseen.crops(1, 64), EPS, steps=10)
    assert [blocker.operation for blocker in result.blockers] == ["round"]


class Detail(nn.Module):
    """Passes a picture on, and darkens each 8×8 block that matches a texture well enough."""

    def __init__(self):
        super().__init__()
        self.texture = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)).sign()
        self.matches = nn.Conv2d(3, 8, 8, 8)
        self.matches.weight.data.zero_()[0] = self.texture / 192
        self.matches.bias.data.fill_(0.1)[0] = -0.215 - self.texture.mean() / 2

    def forward(self, pictures):
        darker = self.matches(pictures).relu()[:, :1]
        return pictures - 100 * nn.functional.interpolate(darker, scale_factor=8)


@pytest.mark.filterwarnings("ignore:The model reconstructs")
@pytest.mark.parametrize("top", [0, 48, 96])
def test_a_unit_that_only_a_part_of_the_picture_can_wake_is_found(top):
    model, pictures = Detail(), torch.full((2, 3, 128, 128), 0.5)
    half = (torch.randperm(192) < 96).view(3, 8, 8)  # so that noise alone leads nowhere
    pictures[..., top : top + 32, :] += (model.texture * half.float() * 0.4).repeat(1, 4, 16)
    by_hand = damage_of(model, pictures, pictures + EPS * model.texture.repeat(1, 16, 16))
    assert (by_hand > 10 * EPS * pictures[0].numel() ** 0.5).all()
    assert (alma.attack(model, pictures, EPS, effort="quick").damage >= 0.95 * by_hand).all()


@given(st.integers(4, 40), st.integers(4, 40), st.integers(2, 16))
def test_tiles_cover_a_picture(height, width, side):
    picture = torch.arange(height * width).view(1, 1, height, width)
    assert torch.equal(tiles(picture, side).unique(), picture.flatten())


class Comparisons(nn.Module):
    """A linear map, and 16 comparisons that each add a little once their own values have moved."""

    def __init__(self, effect, together):
        super().__init__()
        draws = torch.Generator().manual_seed(1)
        self.mixing = torch.eye(128) + 0.001 * torch.randn(128, 128, generator=draws)
        self.signs = torch.randn(128, generator=draws).sign()
        self.effect, self.together = effect, together

    def forward(self, rows):
        readings = ((rows - 0.5) * self.signs / 0.05).unflatten(1, (16, 8)).mean(2)
        if self.together:
            passed = (readings > 0.7).to(rows).sum(1)
        else:
            passed = sum((reading > 0.7).to(rows) for reading in readings.unbind(1))
        return 0.5 + (rows - 0.5) @ self.mixing + self.effect * passed[:, None] * self.signs


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["quick", "standard"])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("effect", [0.00011, 0.0002, 0.001])
def test_many_small_switches_are_found_or_withhold_trust(effect, together, effort):
    model = Comparisons(effect, together)
    rows = 0.5 + 0.002 * torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
    by_hand = damage_of(model, rows, rows + 0.05 * model.signs).mean()
    audit = alma.audit(model, rows, 0.05, effort=effort)
    assert audit.results[0].mean_damage >= 0.97 * by_hand or not audit.summary.trusted
