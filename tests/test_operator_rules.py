"""One rule serves every spelling of an operator, in repairs, switches and token codes alike."""

import operator

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import alma
from alma.gradients import decisions, repair, rules, surrogates
from alma.gradients.rules.rounding import number_margin
from alma.gradients.rules.rule import Arguments, Code, Rule, smoothed_by

EPS = 3 / 255
aten = torch.ops.aten


@torch.library.custom_op("alma_tests::snap", mutates_args=())
def snap(z: torch.Tensor) -> torch.Tensor:
    return z.round()


snap.register_autograd(lambda context, gradient: torch.zeros_like(gradient))

SNAP = Rule(
    ("snap",),
    surrogate=smoothed_by(surrogates.rounded, "zero"),
    margin=number_margin,
    code=lambda z, call, result: Code(decisions.ROUNDING, z),
)


class Quantised(nn.Module):
    def __init__(self, quantise):
        super().__init__()
        self.quantise = quantise
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.encoder = nn.Conv2d(3, 4, 8, 8)
            self.decoder = nn.ConvTranspose2d(4, 3, 8, 8)

    def codes(self, images):
        return self.quantise(2 * self.encoder(4 * images - 2))

    def forward(self, images):
        return self.decoder(self.codes(images)).sigmoid()


@pytest.fixture
def snap_has_a_rule(monkeypatch):
    monkeypatch.setitem(rules.BY_NAME, "snap", SNAP)


def test_an_operator_without_a_rule_stays_blocked_and_has_no_codes(images):
    result = alma.attack(Quantised(snap), images, EPS, steps=10)
    assert any(not blocker.repaired for blocker in result.blockers)
    with pytest.raises(alma.AlmaError, match="needs discrete codes"):
        alma.attack(Quantised(snap), images, EPS, goal="tokens", steps=10)


def test_a_new_rule_repairs_its_operators_gradient(images, snap_has_a_rule):
    result = alma.attack(Quantised(snap), images, EPS, steps=20)
    assert [(b.operation, b.kind, b.repaired) for b in result.blockers] == [("snap", "zero", True)]
    built_in = alma.attack(Quantised(torch.round), images, EPS, steps=20)
    torch.testing.assert_close(result.damage, built_in.damage)
    assert result.score.mean() > 1.5 * result.noise_score.mean()


def test_a_new_rule_gives_its_operators_codes_to_the_goal_tokens(images, snap_has_a_rule):
    model = Quantised(snap)
    result = alma.attack(model, images, EPS, goal="tokens", steps=20)
    flipped = (model.codes(result.adversarial) != model.codes(images)).any(1)
    torch.testing.assert_close(result.score, flipped.float().mean((1, 2)))
    assert result.score.mean() > 2 * result.noise_score.mean()


class FirstCall(TorchFunctionMode):
    name = None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self.name is None:
            self.name, _ = rules.identify(func, kwargs or {})
        return func(*args, **(kwargs or {}))


def rule_of(function, *args):
    args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
    with FirstCall() as seen:
        function(*args)
    return rules.rule_for(seen.name)


Z = torch.tensor([0.3, -1.7, 2.5])
T = torch.Tensor
SPELLINGS = {
    "round": ([Z], [torch.round, T.round_, torch.special.round, aten.round.default]),
    "trunc": ([Z], [torch.trunc, torch.fix, T.fix_, aten.trunc]),
    "floor_divide": ([Z, 2], [torch.floor_divide, operator.floordiv, operator.ifloordiv]),
    "div": ([Z, 2], [torch.div, torch.divide, torch.true_divide, operator.truediv]),
    "remainder": ([Z, 2], [torch.remainder, operator.mod, operator.imod]),
    "sign": ([Z], [torch.sign, torch.sgn, T.sign_]),
    "gt": ([Z, 0], [torch.gt, torch.greater, operator.gt, aten.gt.Scalar]),
    "ge": ([Z, 0], [torch.ge, torch.greater_equal, operator.ge]),
    "lt": ([Z, 0], [torch.lt, torch.less, operator.lt]),
    "le": ([Z, 0], [torch.le, torch.less_equal, operator.le]),
    "long": ([Z], [T.long, T.int, T.short, T.char, T.byte]),
    "to": ([Z, torch.long], [T.to, T.type, aten.to.dtype]),
    "clamp": ([Z, 0, 1], [torch.clamp, torch.clip, T.clamp_]),
    "sigmoid": ([Z], [torch.sigmoid, torch.special.expit, F.sigmoid]),
    "atan": ([Z], [torch.atan, torch.arctan]),
    "softmax": ([Z, 0], [torch.softmax, F.softmax, torch.special.softmax]),
    "item": ([Z[0]], [T.item, float, int]),
    "not": ([Z > 0], [torch.logical_not, torch.bitwise_not, operator.invert]),
    "and": ([Z > 0, Z < 1], [torch.logical_and, torch.bitwise_and, operator.and_, operator.iand]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_an_operator_has_the_same_rule(name):
    args, functions = SPELLINGS[name]
    for function in functions:
        assert rule_of(function, *args) is rules.BY_NAME[name], function


@pytest.mark.parametrize(
    "quantise",
    [
        lambda z: torch.divide(z, 1, rounding_mode="trunc"),
        lambda z: z.type_as(torch.zeros(1, dtype=torch.long)).float(),
        aten.trunc.default,
    ],
    ids=["divide", "type_as", "overload"],
)
def test_other_spellings_of_truncation_make_the_same_codes(images, quantise):
    model = Quantised(quantise)
    result = alma.attack(model, images, EPS, goal="tokens", steps=5)
    flipped = (model.codes(result.adversarial) != model.codes(images)).any(1)
    assert flipped.any()
    torch.testing.assert_close(result.score, flipped.float().mean((1, 2)))


@pytest.mark.parametrize(
    ("name", "rest", "kwargs", "rounds"),
    [
        ("fix", (), {}, True),
        ("char", (), {}, True),
        ("to", (torch.uint8,), {}, True),
        ("type", (torch.long,), {}, True),
        ("type_as", (Z.long(),), {}, True),
        ("div", (2,), {"rounding_mode": "floor"}, True),
        ("div", (2,), {}, False),
        ("to", (torch.double,), {}, False),
        ("to", ("cpu",), {}, False),
    ],
)
def test_a_division_or_a_cast_has_a_margin_just_where_it_rounds(name, rest, kwargs, rounds):
    margins = rules.rule_for(name).margin(Z, Arguments((Z, *rest), kwargs))
    assert bool(margins) == rounds


def test_two_rules_for_one_name_are_refused():
    with pytest.raises(ValueError, match="'snap' has two rules"):
        rules.by_name([SNAP, Rule(("other", "snap"))])


def test_no_rule_is_hidden_by_the_repairs_shortcuts():
    skipped = repair._LAYERS | repair._ABOUT_THE_GRAPH | repair._ABOUT_THE_LAYOUT
    assert not skipped & rules.BY_NAME.keys()
