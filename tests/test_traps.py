"""No false "robust": switches, opaque steps and misleading gradients, against attacks by hand."""

import pytest
import torch
from torch import nn

import alma
from alma import demo
from alma.gradients.flow import is_irregular
from alma.model import traced
from benchmarks.bottlenecks import FAMILIES, Bottlenecked
from tests import traps
from tests.support import Wrapped, damage_of, damages_in, table_of
from tests.traps import DIRECTION, EPS, TRAPS, Trap, by_hand, column, reading

pytestmark = pytest.mark.usefixtures("undrawn")

CROPS = demo.crops(24).take(range(24))


def with_means(*means):
    images = CROPS[:: len(CROPS) // len(means)][: len(means)]
    centred = (images - images.mean((1, 2, 3), keepdim=True)) / 2
    return (centred + column(torch.tensor(means))).clamp(0, 1)


IMAGES = with_means(0.42, 0.385, 0.5)
"""The first two can be tipped over `traps.DARK`, one each way."""
STEPS = 100
"""Examining a model with switches takes some 20 steps from each of so few inputs."""


def checks_of(audit, number=0):
    return {check.name: check for check in audit.results[number].checks}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAPS)
def test_the_default_attack_comes_within_5_percent_of_one_by_hand(vae, name):
    model = Wrapped(vae, TRAPS[name].forward)
    result = alma.attack(model, IMAGES, EPS, steps=STEPS)
    assert result.mean_damage >= 0.95 * by_hand(vae, TRAPS[name], IMAGES).mean()
    torch.testing.assert_close(result.damage, damage_of(model, IMAGES, result.adversarial))
    if TRAPS[name].switch:
        assert any(f"across {TRAPS[name].switch} in" in method for method in result.methods)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAPS)
def test_a_quick_audit_comes_as_near_or_is_not_trusted(vae, name):
    audit = alma.audit(Wrapped(vae, TRAPS[name].forward), IMAGES, EPS, effort="quick")
    near = audit.results[0].mean_damage >= 0.95 * by_hand(vae, TRAPS[name], IMAGES).mean()
    assert near or not audit.summary.trusted


@pytest.mark.filterwarnings("ignore")
def test_a_switch_inside_torchscript_is_crossed(vae):
    side = torch.jit.trace(traps.asleep_in_script, IMAGES)
    trap = Trap(lambda vae, x: vae(x) + column(side(x)), DIRECTION)
    result = alma.attack(Wrapped(vae, trap.forward), IMAGES, EPS, effort="quick")
    assert result.mean_damage >= 0.95 * by_hand(vae, trap, IMAGES).mean()


@pytest.mark.slow
def test_the_report_names_the_switch_and_counts_who_can_reach_it(vae):
    audit = alma.audit(Wrapped(vae, traps.gain_by_if), IMAGES, EPS, steps=STEPS)
    check = checks_of(audit)["switches"]
    assert check.passed
    assert "2 of 3 inputs can be pushed over the switch at lt in the model" in check.detail
    assert "(traps.py:" in check.detail


def test_a_chosen_method_keeps_its_result_and_is_not_trusted(vae):
    model, options = Wrapped(vae, traps.routed_by_mask), {"objective": "output", "steps": 10}
    audit = alma.audit(model, IMAGES, EPS, **options)
    own = alma.attack(model, IMAGES, EPS, **options).mean_damage
    assert audit.results[0].mean_damage == pytest.approx(own, rel=1e-4)
    assert not checks_of(audit)["default_attack"].passed
    assert not checks_of(audit)["switches"].passed
    assert "unexplored" in checks_of(audit)["switches"].detail


@pytest.mark.slow
@pytest.mark.parametrize(
    "side",
    [
        lambda x: 0.3 * (reading(x) - 3).relu(),  # out of reach
        lambda x: 1e-3 * (reading(x) - 0.5).relu(),  # of no weight
    ],
)
def test_a_switch_that_cannot_matter_is_not_counted(vae, side):
    audit = alma.audit(Wrapped(vae, lambda vae, x: vae(x) + column(side(x))), IMAGES, EPS, steps=8)
    assert checks_of(audit)["switches"].detail.startswith("No switch")


def test_a_blocker_that_only_one_input_reaches_is_repaired_for_it(vae):
    images = with_means(0.5, 0.15, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5)  # the diagnosis sees every second
    result = alma.attack(Wrapped(vae, traps.rounded_if_dark), images, EPS, effort="quick")
    soft = traps.coded(lambda z: FAMILIES["rounding"].expert(z, 0.15))
    expected = by_hand(vae, Trap(traps.rounded_if_dark, DIRECTION, stand_in=soft), images[1:2])
    assert result.damage[1] >= 0.95 * expected
    assert "round" in [blocker.operation for blocker in result.blockers]


def test_a_jpeg_encoder_is_attacked_through_and_named_as_opaque(vae):
    audit = alma.audit(Wrapped(vae, traps.behind_jpeg), IMAGES, EPS, effort="quick")
    expected = by_hand(vae, Trap(traps.behind_jpeg, DIRECTION, stand_in=traps.plain), IMAGES)
    assert audit.results[0].mean_damage >= 0.95 * expected.mean()
    check = checks_of(audit)["gradient"]
    assert not check.passed and "opaque" in check.detail and "numpy" in check.detail


def test_a_decision_made_in_numpy_is_opaque(vae):
    def forward(vae, x):
        dark = torch.from_numpy(x.detach().numpy().mean((1, 2, 3)) < traps.DARK)
        return vae(torch.where(column(dark), traps.brighter(x), x))

    result = alma.attack(Wrapped(vae, forward), IMAGES, EPS, effort="quick")
    assert result.mean_damage >= 0.95 * by_hand(vae, Trap(forward, traps.DARKER), IMAGES).mean()
    assert ("opaque", "numpy") in [(b.kind, b.operation) for b in result.blockers]


def test_a_ripple_that_no_operation_gives_away_is_averaged_and_reported(vae):
    model = Wrapped(vae, traps.unseen_ripple)
    objectives = "auto", "output"
    result, plain = (alma.attack(model, IMAGES, EPS, steps=40, objective=o) for o in objectives)
    assert result.mean_damage > 1.3 * plain.mean_damage
    assert [(b.kind, b.repaired) for b in result.blockers] == [("misleading", False)]


def test_a_ripple_withholds_trust_where_the_steps_are_too_few_to_average_it(vae):
    audit = alma.audit(Wrapped(vae, traps.unseen_ripple), IMAGES, EPS, steps=15)
    assert not checks_of(audit)["gradient"].passed


@pytest.mark.slow
@pytest.mark.parametrize("forward", [traps.routed_by_mask, traps.gain_by_where])
def test_crossing_does_not_depend_on_the_batch_size(vae, forward):
    model, images = Wrapped(vae.double(), forward), IMAGES.double()
    one, all_ = (alma.attack(model, images, EPS, effort="quick", batch_size=n) for n in (1, 3))
    torch.testing.assert_close(one.damage, all_.damage, rtol=1e-6, atol=0)


def gain_with_noise(vae, x):
    return traps.gain_by_where(lambda x: vae(x + 0.01 * torch.randn_like(x)), x)


@pytest.mark.slow
def test_a_random_models_far_side_does_not_depend_on_the_batch_size(vae):
    # Only half can cross, so a whole batch has room for both of each one's starts.
    model, images = (
        Wrapped(vae.double(), gain_with_noise),
        with_means(0.42, 0.5, 0.41, 0.55).double(),
    )
    one, all_ = (alma.attack(model, images, EPS, effort="quick", batch_size=n) for n in (1, 4))
    assert [method.startswith("across") for method in all_.methods] == [True, False] * 2
    torch.testing.assert_close(one.damage, all_.damage, rtol=1e-6, atol=0)


class SideBranches(nn.Module):
    """A linear map, and branches that each wake once their own eight values have all moved."""

    def __init__(self, count, wakes):
        super().__init__()
        draws = torch.Generator().manual_seed(1)
        self.register_buffer("mixing", torch.eye(64) + 0.15 * torch.randn(64, 64, generator=draws))
        self.signs, self.effect = torch.randn(2, 64, generator=draws).sign()
        self.count, self.wakes = count, wakes

    def forward(self, rows):
        readings = ((rows - 0.5) * self.signs / 0.05).unflatten(1, (8, 8)).mean(2)
        awake = self.wakes(readings[:, : self.count] - 0.7)
        return 0.5 + (rows - 0.5) @ self.mixing + 0.15 * awake[:, None] * self.effect


WAKING = {
    "a ReLU each": lambda z: sum(3 * unit.relu() for unit in z.unbind(1)),
    "one ReLU": lambda z: 3 * z.relu().sum(1),
    "a comparison each": lambda z: sum((unit > 0).to(z) for unit in z.unbind(1)),
    "one comparison": lambda z: (z > 0).to(z).sum(1),
}
NEAR_HALF = 0.5 + 0.002 * torch.randn(6, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("spelling", WAKING)
def test_switches_whose_effects_add_up_are_all_crossed(count, spelling):
    model = SideBranches(count, WAKING[spelling])
    all_awake = damage_of(model, NEAR_HALF, NEAR_HALF + 0.05 * model.signs)
    assert (alma.attack(model, NEAR_HALF, 0.05, effort="quick").damage >= 0.95 * all_awake).all()


def test_combining_switches_does_not_depend_on_the_batch_size():
    model, rows = SideBranches(4, WAKING["a ReLU each"]).double(), NEAR_HALF[:3].double()
    rows[1, :8] -= 0.05 * model.signs[:8]  # which puts its first branch out of reach
    one, all_ = (alma.attack(model, rows, 0.05, effort="quick", batch_size=n) for n in (1, 3))
    torch.testing.assert_close(one.damage, all_.damage, rtol=1e-6, atol=0)


class LinearExperts(nn.Module):
    """Runs all four and picks one by an argmax, or runs each on its own rows."""

    def __init__(self, dispatches, seed):
        super().__init__()
        draws, self.dispatches = torch.Generator().manual_seed(seed), dispatches
        self.maps = torch.eye(32) + 0.3 * torch.randn(4, 32, 32, generator=draws)
        self.offsets = 0.08 * torch.randn(4, 32, generator=draws)
        self.router = torch.randn(32, 4, generator=draws)

    def forward(self, rows):
        rows = rows - 0.5
        chosen = (rows @ self.router + 0.7 * torch.eye(4)[0]).argmax(1)
        if not self.dispatches:
            every = torch.einsum("bi,eij->bej", rows, self.maps) + self.offsets
            return 0.5 + every[torch.arange(len(rows)), chosen]
        output = torch.zeros_like(rows)
        for expert in range(4):
            if (own := chosen == expert).any():
                output[own] = 0.5 + rows[own] @ self.maps[expert] + self.offsets[expert]
        return output


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 11])  # where the argmax's surrogate points the wrong way
def test_a_mixture_is_attacked_as_hard_however_it_picks_its_expert(seed):
    models = (LinearExperts(dispatches, seed) for dispatches in (False, True))
    picked, dispatched = (alma.attack(m, NEAR_HALF[:3, :32], 0.05) for m in models)
    assert picked.mean_damage == pytest.approx(dispatched.mean_damage, rel=0.02)


@pytest.mark.slow
def test_an_expert_that_the_steps_do_not_suffice_for_withholds_trust():
    audit = alma.audit(LinearExperts(True, 4), NEAR_HALF[:3, :32], 0.05, effort="quick")
    assert "stayed unexplored. Raise --effort." in checks_of(audit)["switches"].detail
    assert checks_of(alma.audit(LinearExperts(True, 4), NEAR_HALF[:3, :32], 0.05))[
        "switches"
    ].passed


class RoundsLowRows(nn.Module):
    def forward(self, rows):
        low = rows.mean(1) < 0.2
        return rows.index_put((low,), (rows[low] * 8).round() / 8) if low.any() else rows


def test_the_steps_of_an_input_with_repairs_of_its_own_are_counted():
    rows = 0.5 + 0.02 * torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    rows[1] -= 0.4  # the diagnosis sees every second
    result = alma.audit(RoundsLowRows(), rows, 0.05).results[0]
    assert "round" in [blocker.operation for blocker in result.blockers]
    assert result.steps >= 400


@pytest.mark.parametrize("rows_of", [torch.unbind, lambda rows: rows.split(1)])
def test_a_loop_over_the_batch_that_calls_only_a_layer_is_noticed(rows_of):
    def forward(layer, rows):
        return torch.vstack([layer(row) for row in rows_of(rows)])

    rows = torch.linspace(0, 1, 12).reshape(3, 4)
    with traced(alma.Autoencoder(Wrapped(nn.Linear(4, 4), forward)), rows) as tracer:
        assert is_irregular(tracer, rows, True)


class Bypass(nn.Module):
    """Reconstructs a row by half, or exactly once its last value passes 1."""

    def forward(self, rows):
        return torch.where(rows[:, -1:] > 1, rows, rows / 2)


@pytest.mark.parametrize(
    "limits",
    [{}, {"norm": "l2"}, {"max_changed": 1}, {"increment": 0.25}, {"smallest": True}],
)
def test_a_switch_is_crossed_for_another_goal_under_each_threat(limits):
    rows = torch.tensor([[3.0, 3, 3, 3, 3, 0.6], [3, -3, 3, 3, 3, 0.7], [3, 3, 3, 3, 3, 0.2]])
    model, goal = alma.Autoencoder(Bypass(), value_range=None), alma.goals.Hide(0.01)
    result = alma.attack(model, rows, 0.5, goal=goal, effort="quick", **limits)
    assert result.succeeded.tolist() == [True, True, False]


def test_what_a_check_finds_is_kept_for_every_input(tmp_path):
    """No gradient leaves this model, and it has more inputs than the checks run on."""

    def forward(_, rows):
        with torch._C.DisableTorchFunction():
            return (rows * torch.tensor([1.0, -1, -1, 1, -1, 1])).detach().cumsum(1)

    model = alma.Autoencoder(Wrapped(nn.Identity(), forward), value_range=None)
    alma.audit(model, torch.randn(20, 6), 0.1, out=tmp_path)
    best = 0.1 * torch.arange(1.0, 7).norm()
    torch.testing.assert_close(damages_in(tmp_path), best.expand(20), rtol=1e-4, atol=0)


def test_no_input_does_worse_at_a_larger_eps(tmp_path):
    model = Bottlenecked(FAMILIES["binary"].spellings["sign"])
    alma.audit(model, CROPS[:6], [EPS, 7.9 / 255], steps=3, out=tmp_path)
    larger, smaller = damages_in(tmp_path).reshape(2, -1)
    assert (larger >= 0.998 * smaller).all()
    assert "a smaller eps" in [row["method"] for row in table_of(tmp_path)]
