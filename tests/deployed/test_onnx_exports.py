"""Whole graphs, as PyTorch exports them and as ONNX Runtime quantises them."""

import logging
import warnings

import onnx
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

import alma
from tests.deployed.onnx_graphs import by_runtime, checked_form, exported
from tests.support import Wrapped


def dense():
    return nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 8))


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3, stride=2, padding=1),
        nn.LeakyReLU(),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1),
        nn.Sigmoid(),
    )


def normalised():
    layers = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.AvgPool2d(4),
        nn.Flatten(),
        nn.Linear(16, 48),
        nn.PReLU(),
        nn.Unflatten(1, (12, 2, 2)),
        nn.PixelShuffle(2),
        nn.InstanceNorm2d(3, affine=True),
    )
    return Wrapped(
        layers, lambda inner, x: functional.interpolate(inner(x), (8, 8), mode="bilinear")
    )


def recurrent(kind):
    def forward(layers, x):
        code = layers[0](x)[0][:, -1:]
        return layers[1](code.repeat(1, 5, 1))[0]

    encoder = kind(8, 3, batch_first=True, bidirectional=True)
    return Wrapped(nn.ModuleList([encoder, kind(6, 8, batch_first=True)]), forward)


def attention():
    return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True))


MODELS = {
    "dense": (dense, (8,)),
    "convolutional": (convolutional, (3, 8, 8)),
    "normalised": (normalised, (3, 8, 8)),
    "LSTM": (lambda: recurrent(nn.LSTM), (5, 8)),
    "GRU": (lambda: recurrent(nn.GRU), (5, 8)),
    "RNN": (lambda: recurrent(nn.RNN), (5, 8)),
    "attention": (attention, (5, 8)),
}


def gradient_of(module, inputs):
    inputs = inputs.clone().requires_grad_()
    return torch.autograd.grad(module(inputs).sin().sum(), inputs)[0]


@pytest.mark.parametrize("batch", [None, 1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_an_export_has_the_runtimes_values_and_its_sources_gradient(tmp_path, name, batch):
    build, shape = MODELS[name]
    source = build()
    path = exported(source, torch.randn(batch or 2, *shape), tmp_path, any_batch=batch is None)
    inputs = torch.randn(9, *shape)
    expected = by_runtime(path, inputs, batch)
    form = checked_form(path, inputs[:4])
    assert form.is_exact
    for count in (1, 7):
        torch.testing.assert_close(form.served(inputs[:count]), expected[:count])
        torch.testing.assert_close(form(inputs[:count]), expected[:count], rtol=1e-4, atol=1e-4)
    gradients = gradient_of(form, inputs), gradient_of(source, inputs)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["normalised", "attention"])
def test_the_newer_exporters_file_is_read_with_its_external_weights(tmp_path, name):
    build, shape = MODELS[name]
    inputs = torch.randn(4, *shape)
    source = build().eval()
    path = tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            source, (inputs[:1],), path, dynamo=True, external_data=True, verbose=False
        )
    assert [file.name for file in alma.load(path).about.files if file.suffix == ".data"]
    torch.testing.assert_close(
        checked_form(path, inputs)(inputs), source(inputs), rtol=1e-4, atol=1e-4
    )


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.batches = iter(inputs.split(1))

    def get_next(self):
        batch = next(self.batches, None)
        return None if batch is None else {"x": batch.numpy()}


def quantised(path, inputs, way):
    target = path.with_name("quantised.onnx")
    # Its first warning would give the root logger a handler.
    logging.root.addHandler(quiet := logging.NullHandler())
    try:
        # Weights of seven bits, since some processors saturate on eight.
        if way == "dynamic":
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_dynamic(path, target, weight_type=unsigned, reduce_range=True)
        else:
            style = quantization.QuantFormat[way]
            options = {"per_channel": True, "reduce_range": True}
            options["activation_type"] = quantization.QuantType.QUInt8
            quantization.quantize_static(path, target, Calibration(inputs), style, **options)
    finally:
        logging.root.removeHandler(quiet)
    return target


@pytest.mark.parametrize(
    ("name", "way", "operator"),
    [
        ("dense", "QDQ", "QuantizeLinear"),
        ("dense", "QOperator", "QGemm"),
        ("dense", "dynamic", "MatMulInteger"),
        ("convolutional", "QDQ", "QuantizeLinear"),
        ("convolutional", "QOperator", "QLinearConv"),
        ("convolutional", "dynamic", "ConvInteger"),
        ("attention", "QDQ", "QuantizeLinear"),
        ("attention", "QOperator", "QLinearMatMul"),
        ("attention", "dynamic", "MatMulInteger"),
        ("LSTM", "dynamic", "DynamicQuantizeLSTM"),
    ],
)
def test_a_quantised_graph_keeps_its_form(tmp_path, name, way, operator):
    build, shape = MODELS[name]
    inputs = torch.randn(16, *shape)
    path = quantised(exported(build(), inputs[:1], tmp_path), inputs, way)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    expected = by_runtime(path, inputs, batch=1)
    form = checked_form(path, inputs[:4])
    assert not form.is_exact
    torch.testing.assert_close(form.served(inputs), expected)
    assert (form(inputs) - expected).abs().mean() < 0.02 * expected.std()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["QOperator", "dynamic"])
def test_rounding_does_not_hide_a_quantised_models_weakness(tmp_path, way):
    source = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 64))
    inputs = torch.randn(32, 64)
    path = quantised(exported(source, inputs[:1], tmp_path), inputs, way)
    on_floats = alma.attack(alma.Autoencoder(source, value_range=None), inputs[:4], 0.3, steps=60)
    found = alma.attack(alma.load(path), inputs[:4], 0.3, steps=60)
    moved = by_runtime(path, found.adversarial, 1) - by_runtime(path, inputs[:4], 1)
    torch.testing.assert_close(found.damage, moved.norm(dim=1))
    assert found.damage.mean() > 0.9 * on_floats.damage.mean()
