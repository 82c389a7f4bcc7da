"""Both estimators of κ, against dense float64 decompositions."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian

import alma
from alma.paper.conditioning.spectra import jacobian_spectrum
from tests.support import Wrapped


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


@pytest.mark.slow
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


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


class Halves(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.encoder, self.middle, self.decoder = nn.Linear(20, 5), middle, nn.Linear(5, 20)

    def forward(self, x):
        return self.decoder(self.middle(self.encoder(x)))


BLOCKS = {
    "round": torch.round,
    "sign": torch.sign,
    "detach": torch.Tensor.detach,
    "look-up": lambda z: torch.eye(5)[z.argmax(1)],
    "numpy": lambda z: torch.from_numpy(z.detach().numpy().copy()),
    "saturated": lambda z: torch.tanh(1e6 * z),
}


@pytest.mark.parametrize("latent", [None, "encoder", "middle"])
@pytest.mark.parametrize("block", BLOCKS)
def test_each_half_is_measured_on_its_own_side_of_a_quantiser(block, latent):
    model = Halves(Through(BLOCKS[block]) if latent else BLOCKS[block])
    wrapped = alma.Autoencoder(model, latent=latent, value_range=None)
    found = alma.conditioning(wrapped, torch.randn(3, 20), estimator="jacobian")
    assert (found.encoder.sigma_max, found.encoder.sigma_min) == extremes(model.encoder.weight)
    assert (found.decoder.sigma_max, found.decoder.sigma_min) == extremes(model.decoder.weight)
    assert not any(layer.sigma_max == 0 and layer.exact for layer in found.layers)


def test_a_decoder_is_measured_where_the_latent_comes_inside_an_object():
    parts = nn.ModuleDict(
        {"encoder": Wrapped(nn.Linear(20, 5), lambda m, x: SimpleNamespace(z=m(x)))}
    )
    parts["decoder"] = nn.Linear(5, 20)
    model = Wrapped(parts, lambda m, x: m["decoder"](m["encoder"](x).z))
    wrapped = alma.Autoencoder(model, latent="inner.encoder", value_range=None)
    found = alma.conditioning(wrapped, torch.randn(3, 20)).decoder
    assert (found.sigma_max, found.sigma_min) == extremes(parts["decoder"].weight)


@pytest.mark.parametrize("last", [torch.round, torch.Tensor.detach])
def test_a_decoder_with_no_slope_at_its_end_is_not_measured(last):
    model = Wrapped(Halves(nn.Identity()), lambda m, x: last(m(x)))
    found = alma.conditioning(alma.Autoencoder(model, value_range=None), torch.randn(3, 20))
    assert found.decoder is None and found.encoder.sigma_max > 0


def test_a_backward_with_no_derivative_of_its_own_is_not_taken_for_zero():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 3 * x)
        backward = staticmethod(lambda context, gradient: 3 * gradient.detach())

    matrix, point = torch.randn(8, 4), torch.ones(4)
    found = jacobian_spectrum(lambda x: matrix @ (x + Triple.apply(x)), point, products=8)
    assert (found.sigma_max, found.sigma_min) == extremes(4 * matrix)
    assert math.isnan(jacobian_spectrum(lambda x: matrix @ Triple.apply(x), point, 4).sigma_max)
