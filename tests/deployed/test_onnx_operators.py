"""Each operator of the PyTorch form, against the cases of `onnx` and against ONNX Runtime."""

import itertools
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from alma.deployed.onnx.operators import OPERATORS, noise
from alma.deployed.onnx.protos import all_nodes, operator_of, opset_of
from alma.deployed.onnx.tensors import Unsupported, from_array, from_proto
from alma.deployed.onnx.translation import translate
from alma.model.restore import private_randomness
from tests.deployed.onnx_graphs import by_runtime, checked_form, floats, graph, node, saved

REFUSED = (
    "FLOAT8|FLOAT4|float4|e4m3|e5m2|float8|INT2|int2|string|training|seq|_opt|past|present"
    "|qk_matmul|window|nonpad|padded_kv|argmax_2d_precomputed_strides"
)
"""Cases that may be refused. A graph with one is searched by queries."""
LEFT_TO_THE_COMPARISON = (
    r"to_U?INT4|quantizelinear_u?int4"  # which are held as bytes, and so do not saturate
    r"|(add|sub|div|mod|min|max|greater|less|equal)_uint16"  # for which PyTorch has no kernel
    r"|empty_set|top_k_same_values"
    r"|include_pad_is_1_ceil_mode_is_True"  # where ONNX Runtime differs from the case
)


def as_tensor(value):
    if isinstance(value, TensorProto):
        return from_proto(value)
    return from_array(np.asarray(value))


def run_case(case):
    program = translate(case.model.graph, opset_of(case.model))
    inputs, outputs = case.data_sets[0]
    names = [value.name for value in case.model.graph.input]
    computed = program.run(dict(zip(names, map(as_tensor, inputs), strict=True)))
    coarse = re.search("bf16|bfloat16", case.name)
    tolerance = {"rtol": 2e-2 if coarse else 2e-3, "atol": 1e-5}
    for ours, theirs in zip(computed, outputs, strict=True):
        expected = as_tensor(theirs).double()
        torch.testing.assert_close(ours.double(), expected, equal_nan=True, **tolerance)


@pytest.mark.slow
def test_every_standard_operator_passes_the_cases_that_onnx_ships():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), private_randomness(torch.device("cpu")):
        cases = collect_testcases()
    passed, failed = set(), {}
    for case in cases:
        used = {operator_of(each) for each in all_nodes(case.model.graph)}
        if used - OPERATORS.keys() or re.search(f"expanded|{LEFT_TO_THE_COMPARISON}", case.name):
            continue
        try:
            run_case(case)
            passed |= used
        except Unsupported as error:
            if not re.search(REFUSED, case.name):
                failed[case.name] = error
        except Exception as error:
            failed[case.name] = error
    assert not failed
    standard = {name for name in OPERATORS if onnx.defs.has(name)}
    assert standard - passed <= noise.OPERATORS.keys()


def assert_as_the_runtime(model, shape, folder, atol=2e-5):
    path = saved(model, folder)
    inputs = torch.randn(shape)
    program = translate(model.graph, opset_of(model))
    [computed] = program.run({"x": inputs})
    torch.testing.assert_close(computed, by_runtime(path, inputs), rtol=1e-4, atol=atol)


COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
SAMPLINGS = [
    *({"mode": "nearest", "nearest_mode": way} for way in ("floor", "ceil", "round_prefer_ceil")),
    {"mode": "nearest"},
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
]


@pytest.mark.parametrize("coordinates", [*COORDINATES, "half_pixel_symmetric"])
def test_resize_samples_where_the_runtime_does(tmp_path, coordinates):
    targets = {"scales": np.float32([1, 1, 2, 0.6]), "sizes": np.int64([2, 3, 3, 16])}
    for sampling, (name, target) in itertools.product(SAMPLINGS, targets.items()):
        inputs = "x,,scales" if name == "scales" else "x,,,sizes"
        resize = node("Resize", inputs, coordinate_transformation_mode=coordinates, **sampling)
        model = graph([resize], [2, 3, 5, 7], **{name: target})
        assert_as_the_runtime(model, (2, 3, 5, 7), tmp_path)


PICTURE = (2, 4, 7, 6)
SEQUENCE = (5, 2, 4)
KERNEL = {"w": (4, 4, 3, 2), "b": (4,)}
POOL = {"kernel_shape": [3, 2], "strides": [2, 3]}
BOTH_WAYS = {"hidden_size": 3, "direction": "bidirectional"}


def cells(gates):
    return {"w": (2, 3 * gates, 4), "r": (2, 3 * gates, 3), "b": (2, 6 * gates), "h": (2, 2, 3)}


SINGLE_NODES = {
    "uneven padding": (node("Conv", "x,w,b", pads=[0, 1, 2, 0], dilations=[2, 1]), PICTURE, KERNEL),
    **{
        f"{operator} {way}": (
            node(operator, "x,w,b", auto_pad=way, strides=[2, 2]),
            PICTURE,
            KERNEL,
        )
        for operator in ("Conv", "ConvTranspose")
        for way in ("SAME_UPPER", "SAME_LOWER", "VALID")
    },
    "transposed, uneven": (
        node("ConvTranspose", "x,w,b", pads=[0, 1, 1, 0], strides=[2, 2], output_padding=[1, 1]),
        PICTURE,
        KERNEL,
    ),
    "transposed, to a shape": (
        node("ConvTranspose", "x,w,b", strides=[2, 2], output_shape=[14, 11]),
        PICTURE,
        KERNEL,
    ),
    "max pool": (node("MaxPool", "x", pads=[0, 1, 1, 0], ceil_mode=1, **POOL), PICTURE, {}),
    **{
        f"mean pool {counts}": (
            node(
                "AveragePool", "x", pads=[1, 1, 0, 0], ceil_mode=1, count_include_pad=counts, **POOL
            ),
            PICTURE,
            {},
        )
        for counts in (0, 1)
    },
    "RNN": (
        node("RNN", "x,w,r,b,,h", activations=["Relu", "Tanh"], **BOTH_WAYS),
        SEQUENCE,
        cells(1),
    ),
    "GRU": (node("GRU", "x,w,r,b,,h", **BOTH_WAYS), SEQUENCE, cells(3)),
    "GRU of PyTorch": (
        node("GRU", "x,w,r,b,,h", linear_before_reset=1, **BOTH_WAYS),
        SEQUENCE,
        cells(3),
    ),
    "LSTM": (node("LSTM", "x,w,r,b,,h,h", **BOTH_WAYS), SEQUENCE, cells(4)),
    "LSTM of Keras 2": (
        node(
            "LSTM",
            "x,w,r,b,,h,h,p",
            activations=["HardSigmoid", "Relu", "Relu"] * 2,
            activation_alpha=[0.2, 0.2],
            activation_beta=[0.5, 0.5],
            **BOTH_WAYS,
        ),
        SEQUENCE,
        cells(4) | {"p": (2, 9)},
    ),
    "Gelu": (node("ms.Gelu", "x"), SEQUENCE, {}),
    "BiasGelu": (node("ms.BiasGelu", "x,b"), SEQUENCE, {"b": (4,)}),
    "FastGelu": (node("ms.FastGelu", "x,b"), SEQUENCE, {"b": (4,)}),
    "QuickGelu": (node("ms.QuickGelu", "x"), SEQUENCE, {}),
    "FusedMatMul": (node("ms.FusedMatMul", "x,w", alpha=0.5, transB=1), SEQUENCE, {"w": (3, 4)}),
    "FusedConv": (
        node("ms.FusedConv", "x,w,b", activation="LeakyRelu", activation_params=[0.3]),
        PICTURE,
        KERNEL,
    ),
    "SkipLayerNorm": (
        node("ms.SkipLayerNormalization", "x,x,a,b,a"),
        SEQUENCE,
        {"a": (4,), "b": (4,)},
    ),
    "SimplifiedLayerNorm": (node("SimplifiedLayerNormalization", "x,a"), SEQUENCE, {"a": (4,)}),
    "fused attention": (
        node("ms.Attention", "x,w,b", num_heads=2, unidirectional=1),
        SEQUENCE,
        {"w": (4, 12), "b": (12,)},
    ),
    "Scaler": (node("ai.onnx.ml.Scaler", "x", offset=[1.0, 2.0], scale=[3.0, 4.0]), (3, 2), {}),
}


@pytest.mark.parametrize("name", SINGLE_NODES)
def test_a_node_gives_what_the_runtime_gives(tmp_path, name):
    one, shape, sizes = SINGLE_NODES[name]
    weights = {weight: floats(*size) / 2 for weight, size in sizes.items()}
    assert_as_the_runtime(graph([one], shape, **weights), shape, tmp_path)


OLD_NODES = {
    "Softmax": (11, node("Softmax", "x", axis=2)),
    "Clip": (10, node("Clip", "x", min=-0.5, max=0.2)),
    "Pad": (10, node("Pad", "x", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=2.0)),
    "Slice": (9, node("Slice", "x", starts=[1], ends=[-1], axes=[2])),
    "Unsqueeze": (11, node("Unsqueeze", "x", axes=[1, -1])),
    "ReduceMean": (13, node("ReduceMean", "x", axes=[1])),
    "Upsample": (7, node("Upsample", "x", scales=[1.0, 1.0, 2.0, 3.0], mode="linear")),
    "Resize": (10, node("Resize", "x,scales")),
}


@pytest.mark.parametrize("name", OLD_NODES)
def test_an_old_opset_keeps_its_meaning(tmp_path, name):
    opset, one = OLD_NODES[name]
    model = graph([one], PICTURE, opset=opset, scales=np.float32([1, 1, 0.6, 1.5]))
    assert_as_the_runtime(model, PICTURE, tmp_path)


ON_BYTES = {
    "QLinearAdd": node("ms.QLinearAdd", "q,s,z,q,t,z,t,z", "r"),
    "QLinearMul": node("ms.QLinearMul", "q,s,z,q,t,z,t,z", "r"),
    "QLinearSigmoid": node("ms.QLinearSigmoid", "q,s,z,t,z", "r"),
    "QLinearLeakyRelu": node("ms.QLinearLeakyRelu", "q,s,z,t,z", "r", alpha=0.3),
    "QLinearSoftmax": node("ms.QLinearSoftmax", "q,s,z,t,z", "r", axis=1, opset=13),
    "QLinearAveragePool": node("ms.QLinearAveragePool", "q,s,z,t,z", "r", **POOL),
    "channels last": node("ms.QLinearGlobalAveragePool", "q,s,z,t,z", "r", channels_last=1),
    "QLinearConcat": node("ms.QLinearConcat", "t,z,q,s,z,q,t,z", "r", axis=1),
    "QLinearWhere": node("ms.QLinearWhere", "mask,q,s,z,q,t,z,t,z", "r"),
}
STEP = 1 / 64


@pytest.mark.parametrize("name", ON_BYTES)
def test_a_quantised_node_is_within_a_step_of_the_runtime(tmp_path, name):
    nodes = [
        node("ms.QuantizeLinear", "x,s,z", "q"),
        ON_BYTES[name],
        node("ms.DequantizeLinear", "r,t,z"),
    ]
    scales = {"s": np.float32(0.03), "t": np.float32(STEP), "z": np.uint8(100)}
    model = graph(nodes, PICTURE, mask=floats(*PICTURE) > 0, **scales)
    assert_as_the_runtime(model, PICTURE, tmp_path, atol=1.01 * STEP)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("ms.DynamicQuantizeMatMul", "x,w,s,z,b")],
        [
            node("DynamicQuantizeLinear", "x", "q,scale,zero"),
            node("ms.MatMulIntegerToFloat", "q,w,scale,s,zero,z,b"),
        ],
    ],
)
def test_a_fused_dynamic_product_gives_what_the_runtime_gives(tmp_path, nodes):
    weight = torch.randint(0, 255, (4, 3), dtype=torch.uint8).numpy()
    scales = {"s": np.float32([0.01, 0.02, 0.03]), "z": np.uint8([100, 128, 90])}
    model = graph(nodes, SEQUENCE, w=weight, b=floats(3), **scales)
    assert_as_the_runtime(model, SEQUENCE, tmp_path)


def test_a_loop_reads_weights_from_outside_and_has_a_gradient(tmp_path):
    def value(name, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, None if kind == TensorProto.FLOAT else [])

    turn = [
        node("MatMul", "state,w", "z"),
        node("Add", "z,x", "next"),
        node("Identity", "on", "still"),
    ]
    inputs = [value("turn", TensorProto.INT64), value("on", TensorProto.BOOL), value("state")]
    body = helper.make_graph(
        turn, "body", inputs, [value("still", TensorProto.BOOL), value("next")]
    )
    weight = torch.randn(4, 4) / 2
    model = graph([node("Loop", "turns,,x", body=body)], ["n", 4], w=weight, turns=np.int64(2))
    rows = torch.randn(3, 4)
    form = checked_form(saved(model, tmp_path), rows)
    jacobian = torch.autograd.functional.jacobian(form, rows[:1]).reshape(4, 4)
    torch.testing.assert_close(jacobian.T, weight @ weight + weight + torch.eye(4))
