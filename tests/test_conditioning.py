"""Both estimators of κ, against dense float64 decompositions."""

import math

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian

import alma
from alma.model.spectra import jacobian_spectrum


def extremes(matrix):
    values = torch.linalg.svdvals(matrix.detach().double())
    return pytest.approx((values[0].item(), values[-1].item()), rel=1e-5)


def dense_jacobian(module, point):
    return jacobian(module.double(), point.double()).reshape(-1, point.numel())


@pytest.mark.parametrize("estimator", ["weight", "jacobian"])
def test_a_linear_autoencoder_has_its_weights_singular_values(estimator):
    model = nn.Sequential(nn.Linear(20, 12), nn.Linear(12, 5), nn.Linear(5, 20))
    found = alma.conditioning(model, torch.rand(3, 20), estimator=estimator)
    assert found.estimator == estimator
    assert [layer.part for layer in found.layers] == ["encoder", "encoder", "decoder"]
    for layer, module in zip(found.layers, model, strict=True):
        assert (layer.sigma_max, layer.sigma_min) == extremes(module.weight)
        assert layer.kappa == pytest.approx(torch.linalg.cond(module.weight.double()).item())
    total = sum(layer.kappa for layer in found.layers)
    assert found.layers[0].weight == pytest.approx((total - found.layers[0].kappa) / (2 * total))
    encoder, decoder = found.encoder, found.decoder
    assert (encoder.sigma_max, encoder.sigma_min) == extremes(model[1].weight @ model[0].weight)
    assert (decoder.sigma_max, decoder.sigma_min) == extremes(model[2].weight)


def test_a_convolution_and_an_activation_by_each_estimator():
    model = nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.Tanh(), nn.ConvTranspose2d(3, 2, 4, 2, 1))
    images = torch.rand(2, 2, 8, 8)
    by_weight = alma.conditioning(model, images).layers
    assert (by_weight[0].sigma_max, by_weight[0].sigma_min) == extremes(model[0].weight.flatten(1))
    assert by_weight[1].kappa == 1
    point = images[:1]
    for layer, module in zip(
        alma.conditioning(model, images, estimator="jacobian").layers, model, strict=True
    ):
        assert (layer.sigma_max, layer.sigma_min) == extremes(dense_jacobian(module, point))
        assert layer.exact
        point = module(point.double())


def test_the_matrix_free_path_converges_or_says_that_it_did_not():
    convolution, point = nn.Conv2d(3, 4, 4, 4).double(), torch.rand(1, 3, 48, 48).double()
    found = jacobian_spectrum(convolution, point, products=400)
    assert found.exact
    assert (found.sigma_max, found.sigma_min) == extremes(dense_jacobian(convolution, point))

    scales = torch.logspace(0, -5, 2000, dtype=torch.float64)
    hard = jacobian_spectrum(lambda x: scales * x, torch.ones(2000).double(), products=400)
    assert not hard.exact
    assert hard.sigma_max == pytest.approx(1, rel=1e-2) and hard.sigma_min >= 1e-5


def test_a_singular_layer_has_infinite_kappa_and_finite_weights():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 3), nn.Linear(3, 6))
    model[1].weight.data[2] = model[1].weight.data[0]
    layers = alma.conditioning(model, torch.rand(2, 6)).layers
    assert layers[1].kappa == math.inf
    assert [layer.weight for layer in layers] == [0.5, 0, 0.5]
    assert alma.conditioning(model, torch.rand(2, 6), kappa_cap=100).layers[1].weight > 0
