"""Distances, objectives and Eq. 12, against values worked out by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

from alma.model import Trace
from alma.paper.objectives.distances import DISTANCES, l2
from alma.paper.objectives.layer_objectives import Objective, layer_weights

A, B = torch.tensor([[1.0, 2, 3, 6]]), torch.tensor([[4.0, 0, 2, 2]])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("l2", (9 + 4 + 1 + 16) / 4),
        ("wasserstein", (1 + 0 + 1 + 2) / 4),
        # Means 3 and 2, variances 3.5 and 2.
        ("skl", ((3.5 + 1) / 2 + (2 + 1) / 3.5 - 2) / 4),
        ("cosine", 1 - 22 / math.sqrt(50 * 24)),
    ],
)
def test_distance_equals_its_formula_for_each_image_alone(name, expected):
    both = DISTANCES[name](torch.cat([A, 100 * B]), torch.cat([B, 100 * B]))
    assert both.tolist() == pytest.approx([expected, 0], abs=1e-6)


def test_skl_agrees_with_pytorchs_kl_divergence():
    a, b = torch.randn(3, 2, 5), 1 + 2 * torch.randn(3, 2, 5)
    p, q = (Normal(t.mean((1, 2)), t.std((1, 2), correction=0)) for t in (a, b))
    expected = (kl_divergence(p, q) + kl_divergence(q, p)) / 2
    torch.testing.assert_close(DISTANCES["skl"](a, b), expected)


@pytest.mark.parametrize("name", DISTANCES)
@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 1), (1, 0), (0.5, 0.5)])
def test_constant_tensors_give_finite_values_and_gradients(name, first, second):
    a = torch.full((2, 8), float(first), requires_grad=True)
    value = DISTANCES[name](a, torch.full((2, 8), float(second)))
    assert value.isfinite().all() and torch.autograd.grad(value.sum(), a)[0].isfinite().all()
    assert (value == 0).all() == (first == second)


def test_objectives_are_the_papers_products():
    def trace(output, latent, layers):
        tensors = [torch.full((1, 2), float(value)) for value in (output, latent, *layers)]
        return Trace(A, A, (tensors[output < 0],), (tensors[1],), tuple(tensors[2:]))

    attacked, clean = trace(2, 3, (1, 3, 2)), trace(0, 0, (0, 0, 0))
    values = {
        name: Objective(name, l2, (0.5, 0.25, 0.25))(attacked, clean).item()
        for name in ("latent", "output", "lma", "alma")
    }
    assert values == {"latent": 9, "output": 4, "lma": 36, "alma": 4 * (0.5 * 1 + 0.25 * 9)}
    encoder_only = Objective("alma", l2, (0.5, 0.25, 0.25), encoder_only=True)
    assert encoder_only(trace(-1, 3, (1, 2, 3)), trace(-1, 0, (0, 0, 0))) == 9 * (0.5 + 0.25 * 4)


def test_weights_follow_equation_12():
    assert layer_weights([1, 3, 6]) == pytest.approx([9 / 20, 7 / 20, 4 / 20])
    assert layer_weights([1, 3, 1e9], cap=6) == pytest.approx([9 / 20, 7 / 20, 4 / 20])


def test_infinite_kappas_give_the_formulas_limit():
    assert layer_weights([2, math.inf, 5]) == pytest.approx([0.5, 0, 0.5])
    assert layer_weights([2, math.inf, math.inf]) == pytest.approx(layer_weights([2, 1e15, 1e15]))


@given(st.lists(st.floats(min_value=1), min_size=2, max_size=30))
def test_weights_sum_to_one_and_none_exceeds_one_over_n_minus_one(kappas):
    weights = layer_weights(kappas)
    assert sum(weights) == pytest.approx(1)
    assert all(0 <= weight <= 1 / (len(kappas) - 1) for weight in weights)
