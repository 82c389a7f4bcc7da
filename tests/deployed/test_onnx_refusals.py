"""Files that are not read, and that each refusal's remedy works."""

import os
import shutil
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import alma
from tests.deployed.onnx_graphs import floats, graph, node, saved

WEIGHT = np.arange(36, dtype=np.float32).reshape(6, 6)


def product():
    return graph([node("MatMul", "x,w")], ["n", 6], w=WEIGHT)


def with_weights_at(folder, location, **entries):
    model = product()
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_is_the_product(path):
    assert torch.equal(alma.load(path)(torch.eye(6)), torch.from_numpy(WEIGHT))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    model = product()
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(alma.AlmaError, match="Copy it again"):
            alma.load(tmp_path / "cut.onnx")


def test_a_file_is_known_by_its_contents(tmp_path):
    assert_is_the_product(saved(product(), tmp_path).rename(tmp_path / "model.bin"))


def test_a_file_that_is_too_large_is_not_read(tmp_path):
    path = saved(product(), tmp_path)
    os.truncate(path, 3 * 2**30)
    with pytest.raises(alma.AlmaError, match=r"3\.0 GiB"):
        alma.load(path)


def test_external_weights_count_towards_the_size(tmp_path):
    (tmp_path / "weights").touch()
    os.truncate(tmp_path / "weights", 3 * 2**30)
    with pytest.raises(alma.AlmaError, match=r"3\.0 GiB"):
        alma.load(with_weights_at(tmp_path, "weights"))


def test_external_weights_are_read_from_their_offset(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "weights").write_bytes(b"ahead" + WEIGHT.tobytes() + b"behind")
    assert_is_the_product(with_weights_at(tmp_path, "data/weights", offset=5, length=144))


@pytest.mark.parametrize("entries", [{"length": 144}, {"offset": -1}, {"offset": "x"}, {}])
def test_truncated_external_weights_are_refused(tmp_path, entries):
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes()[:100])
    with pytest.raises(alma.AlmaError, match=r"Copy (both files|it) again"):
        alma.load(with_weights_at(tmp_path, "weights", **entries))


def test_missing_weights_are_named_and_can_be_copied_in(tmp_path):
    path = with_weights_at(tmp_path, "weights")
    with pytest.raises(alma.AlmaError, match=r"'weights'.*Copy that file"):
        alma.load(path)
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes())
    assert_is_the_product(path)


@pytest.mark.parametrize("location", ["{}/weights", "../weights", "a/../../weights", r"..\weights"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes())
    with pytest.raises(alma.AlmaError, match="within the model's folder"):
        alma.load(with_weights_at(tmp_path / "model", location.format(tmp_path)))


def test_a_link_out_of_the_folder_is_refused_until_it_is_copied(tmp_path):
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes())
    path = with_weights_at(tmp_path / "model", "link")
    (path.parent / "link").symlink_to(tmp_path / "weights")
    with pytest.raises(alma.AlmaError, match="cp -rL"):
        alma.load(path)
    assert_is_the_product(shutil.copytree(path.parent, tmp_path / "copy") / path.name)


def test_a_constant_node_may_not_read_outside_the_folder_either(tmp_path):
    model = onnx.load(with_weights_at(tmp_path, "../weights"), load_external_data=False)
    constant = helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop())
    model.graph.node.insert(0, constant)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(alma.AlmaError, match="within the model's folder"):
        alma.load(tmp_path / "model.onnx")


def test_a_weight_that_declares_more_than_it_holds_is_refused(tmp_path):
    model = product()
    model.graph.initializer[0].dims[:] = [6, 10**12]
    with pytest.raises(alma.AlmaError, match="1000000000000"):
        alma.load(saved(model, tmp_path))


HUGE = {
    "an input": ([node("Relu", "x")], [1, 10**6, 10**6]),
    "a constant": ([node("ConstantOfShape", "sides", "c"), node("Add", "x,c")], ["n", 1]),
    "a computed shape": (
        [node("Abs", "sides", "same"), node("ConstantOfShape", "same", "c"), node("Add", "x,c")],
        ["n", 1],
    ),
    "a computed product": (
        [
            node("Abs", "column", "same"),
            node("ConstantOfShape", "same", "tall"),
            node("Transpose", "tall", "wide"),
            node("Add", "tall,wide", "c"),
            node("Add", "x,c"),
        ],
        ["n", 1],
    ),
    "a computed repeat": ([node("Abs", "sides", "same"), node("Tile", "x,same")], ["n", 1]),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_small_file_that_asks_for_a_huge_tensor_is_refused(tmp_path, name):
    model = graph(*HUGE[name], sides=np.int64([10**6, 10**6]), column=np.int64([10**6, 1]))
    with pytest.raises(alma.AlmaError, match="asks for a tensor of shape"):
        alma.load(saved(model, tmp_path))


def test_a_second_input_is_named(tmp_path):
    model = graph([node("Add", "x,mask")], ["n", 6])
    model.graph.input.append(helper.make_tensor_value_info("mask", TensorProto.FLOAT, ["n", 6]))
    with pytest.raises(alma.AlmaError, match=r"2 inputs.*mask"):
        alma.load(saved(model, tmp_path))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Unheard", "x", name="odd")], "'odd'"),
        ([node("Add", "x,absent")], "'absent'"),
        ([node("Add", "x,b", "a"), node("Relu", "a", "b"), node("Relu", "b")], "cycle"),
    ],
)
def test_a_graph_that_nothing_can_run_is_refused(tmp_path, nodes, cause):
    with pytest.raises(
        alma.AlmaError, match=f"ONNX Runtime refuses.*cannot run it either.*{cause}"
    ):
        alma.load(saved(graph(nodes, ["n", 6]), tmp_path))


def test_data_of_another_shape_is_told_the_graphs(tmp_path):
    with pytest.raises(alma.AlmaError, match=r"inputs of shape \(6\)"):
        alma.attack(alma.load(saved(product(), tmp_path)), floats(3, 7), 0.1)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = saved(product(), tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(alma.AlmaError, match=r"alma-audit\[onnx\]"):
        alma.load(path)
