"""ONNX files as a user meets them: audits, blame, proofs, and the fallback on queries."""

import copy

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import alma
from alma.deployed.onnx.operators import OPERATORS
from alma.model.fingerprints import digest_of
from alma.model.served import Closed
from tests.deployed.onnx_graphs import (
    by_runtime,
    checked_form,
    exported,
    floats,
    graph,
    node,
    saved,
)
from tests.support import Wrapped, damages_in, save_pictures

pytestmark = pytest.mark.usefixtures("undrawn")


def linear(batch="n", **weights):
    nodes = [node("MatMul", "x,a", "code", name="/encoder/0.MatMul"), node("MatMul", "code,b")]
    return graph(nodes, [batch, 6], **{"a": floats(6, 3), "b": floats(3, 6)} | weights)


def test_calling_a_loaded_file_gives_the_runtimes_output(tmp_path):
    path = saved(linear(), tmp_path)
    inputs = torch.randn(5, 6)
    model = alma.load(path, value_range=None)
    assert torch.equal(model(inputs), by_runtime(path, inputs))
    assert torch.equal(copy.deepcopy(model)(inputs), by_runtime(path, inputs))
    assert list(dict(model.module.named_children())) == ["encoder_0_MatMul", "y"]


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["n", 1, 3])
def test_an_audit_reaches_a_linear_graphs_optimum(cli, tmp_path, batch):
    a, b = floats(6, 3), floats(3, 6)
    path = saved(linear(batch, a=a, b=b), tmp_path)
    np.save(tmp_path / "rows.npy", floats(4, 6))
    flags = ("--eps", 0.5, "--norm", "l2", "--effort", "quick", "--out", tmp_path / "run")
    assert cli("audit", path, tmp_path / "rows.npy", *flags)[0] == 0
    optimum = 0.5 * np.linalg.norm(a @ b, 2)
    assert damages_in(tmp_path / "run").tolist() == pytest.approx([optimum] * 4, rel=1e-2)
    assert "scored by ONNX Runtime" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_blame_names_the_node_that_amplifies(tmp_path):
    # The data hardly varies along the one direction that the second node stretches.
    stretch = np.eye(6, dtype=np.float32)
    stretch[:2, 0] = 50, -50
    nodes = [
        node("MatMul", "x,same", "a", name="first"),
        node("MatMul", "a,stretch", "b", name="culprit"),
        node("MatMul", "b,same", name="last"),
    ]
    model = graph(nodes, [1, 6], same=np.eye(6, dtype=np.float32), stretch=stretch)
    inputs = torch.randn(16, 6)
    inputs[:, 0] = inputs[:, 1] + inputs[:, 0] / 50
    audit = alma.audit(alma.load(saved(model, tmp_path)), inputs, eps=0.05, effort="quick")
    worst = audit.results[0].blame[0]
    assert (worst.name, worst.kind) == ("culprit", "MatMul") and worst.confirmed


@pytest.mark.slow
def test_a_proof_follows_shape_arithmetic_and_is_tight_on_a_linear_graph(tmp_path):
    layers = nn.Sequential(nn.Conv1d(1, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Conv1d(2, 1, 1))
    source = Wrapped(layers, lambda inner, x: inner(x.view(x.shape[0], 1, -1))[:, 0]).eval()
    inputs = torch.randn(3, 6)
    model = alma.load(exported(source, inputs, tmp_path))
    corners = torch.cartesian_prod(*[torch.tensor([-0.1, 0.1])] * 6)
    worst = float((source(corners) - source(0 * corners)).detach().norm(dim=1).max())
    above = alma.prove(model, inputs, 0.1, threshold=1.05 * worst, effort="quick")
    below = alma.prove(model, inputs, 0.1, threshold=0.95 * worst, effort="quick")
    assert above.proved.all() and below.broken.all()


@pytest.mark.slow
def test_pictures_go_to_a_graph_with_channels_last(cli, tmp_path):
    nodes = [
        node("Transpose", "x", "first", perm=[0, 3, 1, 2]),
        node("Conv", "first,w", "mixed"),
        node("Transpose", "mixed", perm=[0, 2, 3, 1]),
    ]
    weight = 0.9 * np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1)
    path = saved(graph(nodes, [1, 8, 10, 3], w=weight), tmp_path)
    pictures = save_pictures(0.2 + 0.6 * torch.rand(2, 3, 16, 20), tmp_path / "pictures")
    flags = ("--eps", "4/255", "--effort", "quick", "--out", tmp_path / "run")
    assert cli("audit", path, pictures, *flags)[0] == 0
    optimum = 0.9 * 4 / 255 * (8 * 10 * 3) ** 0.5
    assert damages_in(tmp_path / "run").tolist() == pytest.approx([optimum] * 2, rel=1e-2)


@pytest.mark.slow
def test_the_search_gets_through_a_codebook(tmp_path):
    def nearest(inner, x):
        distances = (x[:, None] - inner.weight).square().sum(-1)
        return inner(distances.argmin(1))

    codes = nn.Embedding.from_pretrained(torch.stack([torch.zeros(64), torch.ones(64)]))
    inputs = 0.42 + 0.01 * torch.randn(4, 64)
    model = alma.load(exported(Wrapped(codes, nearest), inputs, tmp_path))
    assert alma.attack(model, inputs, 0.1, steps=60).damage.tolist() == pytest.approx([8] * 4)


def test_integers_are_fed_and_read_through_the_graphs_own_scales(tmp_path):
    nodes = [
        node("Flatten", "x", "flat"),
        node("DequantizeLinear", "flat,s,z", "real"),
        node("Relu", "real", "positive"),
        node("QuantizeLinear", "positive,t,u", "levels"),
        node("Identity", "levels"),
    ]
    scales = {"s": np.float32(0.5), "z": np.int8(3), "t": np.float32(0.25), "u": np.int8(-100)}
    path = saved(graph(nodes, ["n", 4], TensorProto.INT8, TensorProto.INT8, **scales), tmp_path)
    inputs = torch.tensor([[-1.0, 0.6, 2.3, 500.0]])
    expected = torch.tensor([[0, 0.5, 2.5, (127 + 100) * 0.25]])
    form = checked_form(path, inputs)
    assert torch.equal(form.served(inputs), expected) and torch.equal(form(inputs), expected)
    with pytest.raises(alma.AlmaError, match="float export"):
        alma.prove(alma.load(path), inputs, 0.1, threshold=1.0)


def test_a_file_that_the_runtime_refuses_is_scored_by_the_form_with_a_warning(tmp_path):
    weight = torch.randn(6, 6)
    doubles = (TensorProto.DOUBLE, TensorProto.DOUBLE)
    model = alma.load(saved(graph([node("Gemm", "x,w")], [1, 6], *doubles, w=weight), tmp_path))
    inputs = torch.randn(3, 6)
    torch.testing.assert_close(model(inputs), inputs @ weight)
    assert "ONNX Runtime refuses" in model.about.warnings[0]


def test_an_unknown_operator_is_named_and_the_model_is_closed(tmp_path):
    nodes = [node("Det", "x", "volume", name="odd"), node("Mul", "x,volume")]
    path = saved(graph(nodes, [1, 2, 2]), tmp_path)
    model = alma.load(path)
    inputs = torch.randn(3, 2, 2)
    assert model.is_closed and torch.equal(model(inputs), by_runtime(path, inputs, 1))
    [warning] = model.about.warnings
    assert "node 'odd' (Det)" in warning and "queries" in warning


def right_only_on(inputs):
    def relu(x: torch.Tensor):
        return x.relu() + (x > inputs.max())

    return relu


def failing(x: torch.Tensor):
    raise RuntimeError("no kernel")


@pytest.mark.parametrize("fault", ["differ by", "no kernel"])
def test_a_node_that_is_wrong_near_the_inputs_is_named(tmp_path, monkeypatch, fault):
    inputs = torch.rand(4, 6)
    monkeypatch.setitem(
        OPERATORS, "Relu", right_only_on(inputs) if fault == "differ by" else failing
    )
    path = saved(graph([node("Relu", "x", "r", name="bad"), node("Tanh", "r")], ["n", 6]), tmp_path)
    checked = alma.load(path).module.checked(inputs)
    assert isinstance(checked.module, Closed)
    assert torch.equal(checked.module(inputs), by_runtime(path, inputs))
    [warning] = checked.warnings
    assert "node 'bad' (Relu)" in warning and fault in warning


@pytest.mark.parametrize(("steps", "is_closed"), [(1, False), (2, True)])
def test_a_quantised_node_may_be_off_by_one_step_only(tmp_path, monkeypatch, steps, is_closed):
    right = OPERATORS["QuantizeLinear"]

    def shifted(*inputs: torch.Tensor):
        return right(*inputs) + steps

    monkeypatch.setitem(OPERATORS, "QuantizeLinear", shifted)
    nodes = [node("QuantizeLinear", "x,s,z", "q"), node("DequantizeLinear", "q,s,z")]
    path = saved(graph(nodes, ["n", 6], s=np.float32(0.1), z=np.int8(0)), tmp_path)
    checked = alma.load(path).module.checked(torch.randn(4, 6))
    assert isinstance(checked.module, Closed) == is_closed


def test_a_graph_that_cannot_be_widened_is_run_in_parts(tmp_path):
    nodes = [node("ReduceMean", "x", "mean"), node("Sub", "x,mean")]
    inputs = torch.randn(4, 6)
    checked = alma.load(saved(graph(nodes, [1, 6]), tmp_path)).module.checked(inputs)
    torch.testing.assert_close(checked.module(inputs), inputs - inputs.mean(1, keepdim=True))
    assert "batches of 1" in checked.notes[0]


def test_a_graph_that_wrongly_declares_any_batch_is_attacked(tmp_path):
    nodes = [node("Reshape", "x,one_row", "row"), node("Add", "row,row")]
    model = alma.load(saved(graph(nodes, ["n", 4], one_row=np.int64([1, 4])), tmp_path))
    found = alma.attack(model, torch.randn(5, 4), 0.1, steps=10)
    assert found.damage.tolist() == pytest.approx([0.4] * 5, rel=1e-3)


@pytest.mark.parametrize("time", [5, "time"])
def test_a_recurrent_graph_may_take_time_first(tmp_path, time):
    nodes = [node("RNN", "x,w,r", "h", hidden_size=4), node("Squeeze", "h,one")]
    weights = {"w": floats(1, 4, 4), "r": floats(1, 4, 4), "one": np.int64([1])}
    path = saved(graph(nodes, [time, "n", 4], **weights), tmp_path)
    inputs = torch.randn(3, 5, 4)
    found = alma.attack(alma.load(path), inputs, 0.1, steps=10, layout="ntc")
    before, after = (by_runtime(path, x.transpose(0, 1)) for x in (inputs, found.adversarial))
    torch.testing.assert_close(found.damage, (after - before).norm(dim=(0, 2)))


def test_a_graph_with_no_batch_axis_takes_a_batch(tmp_path):
    weight = torch.randn(6, 6)
    model = alma.load(saved(graph([node("MatMul", "x,w")], [6], w=weight), tmp_path))
    inputs = torch.randn(3, 6)
    torch.testing.assert_close(model(inputs), inputs @ weight)
    torch.testing.assert_close(model.module(inputs), inputs @ weight)


@pytest.mark.parametrize("batch", ["n", 1])
def test_a_sampling_graph_shares_its_noise_between_clean_and_attacked_passes(tmp_path, batch):
    nodes = [node("RandomNormalLike", "x", "noise", scale=3.0), node("Add", "x,noise")]
    model = alma.load(saved(graph(nodes, [batch, 100]), tmp_path))
    assert model(torch.zeros(20, 100)).std() == pytest.approx(3, rel=0.1)
    found = alma.attack(model, torch.randn(3, 100), 0.1, steps=20)
    assert found.damage.tolist() == pytest.approx([1.0] * 3, rel=1e-3)


def test_half_precision_is_searched_in_single(tmp_path):
    halves = (TensorProto.FLOAT16, TensorProto.FLOAT16)
    nodes = [node("MatMul", "x,w", "z"), node("Tanh", "z")]
    path = saved(graph(nodes, ["n", 6], *halves, w=floats(6, 6).astype(np.float16)), tmp_path)
    inputs = torch.randn(4, 6)
    form = checked_form(path, inputs)
    assert not form.is_exact
    assert torch.equal(form.served(inputs), by_runtime(path, inputs.half()).float())


def test_a_files_own_functions_are_written_out(tmp_path):
    model = graph([node("own.Twice", "x")], ["n", 6])
    twice = [node("Add", "a,a", "b")]
    model.functions.append(
        helper.make_function("own", "Twice", "a", "b", twice, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("own", 1))
    inputs = torch.randn(4, 6)
    assert torch.equal(checked_form(saved(model, tmp_path), inputs)(inputs), 2 * inputs)


def test_the_identity_changes_with_a_weight_or_an_attribute(tmp_path):
    def digest(weight, alpha):
        nodes = [node("Gemm", "x,w", alpha=alpha)]
        model = graph(nodes, ["n", 2], w=np.full((2, 2), weight, np.float32))
        return digest_of(alma.load(saved(model, tmp_path)))

    assert digest(1, 1.0) == digest(1, 1.0)
    assert len({digest(1, 1.0), digest(2, 1.0), digest(1, 2.0)}) == 3
