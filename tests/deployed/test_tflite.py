"""TFLite files, written here from the format's schema and run by its own interpreter."""

import numpy as np
import pytest
import torch
from torch import nn

import alma
from tests.support import damages_in

pytestmark = pytest.mark.usefixtures("undrawn")
SCALE, WIDTH = 0.05, 6


def write_dense(path, weight, batch=1):
    """Write y = Wx in int8. The input and the output have the step `SCALE`, and W has 1/64."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def made(kind, **fields):
        value = getattr(schema, f"{kind}T")()
        vars(value).update(fields)
        return value

    def tensor(name, shape, scale, zero, buffer=0):
        scales = made("QuantizationParameters", scale=[scale], zeroPoint=[zero])
        fields = {"name": name, "shape": shape, "buffer": buffer, "quantization": scales}
        return made("Tensor", type=schema.TensorType.INT8, **fields)

    tensors = [
        tensor("x", [batch, WIDTH], SCALE, 3),
        tensor("w", [WIDTH, WIDTH], 1 / 64, 0, buffer=1),
        tensor("y", [batch, WIDTH], SCALE, -2),
    ]
    options = {"builtinOptionsType": schema.BuiltinOptions.FullyConnectedOptions}
    options["builtinOptions"] = made("FullyConnectedOptions")
    dense = made("Operator", inputs=[0, 1, -1], outputs=[2], **options)
    code = schema.BuiltinOperator.FULLY_CONNECTED
    model = made(
        "Model",
        version=3,
        operatorCodes=[
            made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=6)
        ],
        subgraphs=[made("SubGraph", tensors=tensors, inputs=[0], outputs=[2], operators=[dense])],
        buffers=[
            made("Buffer"),
            made("Buffer", data=(64 * weight).astype(np.int8).view(np.uint8).ravel()),
        ],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())
    return path


@pytest.fixture
def weight():
    return np.random.default_rng(0).integers(-40, 40, (WIDTH, WIDTH)) / 64


@pytest.mark.parametrize("batch", [1, 4])
def test_it_is_fed_and_read_through_its_own_scales(weight, tmp_path, batch):
    model, rows = (
        alma.load(write_dense(tmp_path / "m.tflite", weight, batch)),
        torch.randn(7, WIDTH),
    )
    exact = (rows / SCALE).round().double() * SCALE @ torch.tensor(weight).T
    assert (model(rows) - exact).abs().max() <= 0.51 * SCALE


def test_a_float_run_is_replayed_on_it_and_a_search_does_as_well(weight, tmp_path, cli):
    layer, rows = nn.Linear(WIDTH, WIDTH, bias=False), torch.randn(8, WIDTH) / 2
    layer.weight.data = torch.tensor(weight).float()
    np.save(tmp_path / "rows.npy", rows.numpy())
    path, data = write_dense(tmp_path / "m.tflite", weight), tmp_path / "rows.npy"
    run = alma.audit(alma.Autoencoder(layer, value_range=None), data, 0.5, out=tmp_path / "run")
    assert cli("replay", tmp_path / "run", path, data, "--out", tmp_path / "again")[0] == 0
    replayed = damages_in(tmp_path / "again")
    assert (replayed - run.results[0].mean_damage).abs().max() <= SCALE * WIDTH**0.5
    assert (
        cli("audit", path, data, "--eps", 0.5, "--queries", 400, "--out", tmp_path / "own")[0] == 0
    )
    assert damages_in(tmp_path / "own").mean() >= 0.99 * replayed.mean()


@pytest.mark.parametrize("kept", [0, 6, 200])
def test_a_truncated_file_is_named(weight, tmp_path, kept):
    path = write_dense(tmp_path / "m.tflite", weight)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(alma.AlmaError, match=r"truncated|empty"):
        alma.load(path)
