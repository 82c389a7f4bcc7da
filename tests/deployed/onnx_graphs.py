"""Small ONNX files for the tests, and ONNX Runtime's own answers for them."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import alma
from alma.deployed.onnx.onnx_model import OnnxModel


def node(operator, inputs, outputs="y", **attributes):
    """Names are apart by commas. An operator that starts with ms. is ONNX Runtime's own."""
    domain, _, name = operator.replace("ms.", "com.microsoft.").rpartition(".")
    return helper.make_node(
        name, inputs.split(","), outputs.split(","), domain=domain, **attributes
    )


def graph(nodes, shape, takes=TensorProto.FLOAT, returns=TensorProto.FLOAT, opset=21, **weights):
    """Return a model from x to y."""
    given = helper.make_tensor_value_info("x", takes, shape)
    returned = helper.make_tensor_value_info("y", returns, None)
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    domains = {"": opset, "com.microsoft": 1, "ai.onnx.ml": 2}
    opsets = [helper.make_opsetid(*entry) for entry in domains.items()]
    body = helper.make_graph(nodes, "test", [given], [returned], stored)
    return helper.make_model(body, opset_imports=opsets, ir_version=10)


def saved(model, folder):
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def floats(*shape):
    return torch.randn(shape).numpy()


def exported(module, example, folder, any_batch=True):
    path = folder / "model.onnx"
    axes = {"x": {0: "batch"}, "y": {0: "batch"}} if any_batch else None
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (example,), path, dynamo=False, opset_version=18, **names)
    return path


def by_runtime(path, inputs, batch=None):
    session = onnxruntime.InferenceSession(path)
    parts = inputs.split(batch or len(inputs))
    outputs = [session.run(None, {"x": part.numpy()})[0] for part in parts]
    return torch.from_numpy(np.concatenate(outputs))


def checked_form(path, inputs):
    """Return the module as a search gets it. It must have needed no fallback."""
    model = alma.load(path, value_range=None)
    checked = model.module.checked(inputs)
    assert (model.about.warnings, checked.warnings, checked.notes) == ((), (), ())
    assert isinstance(checked.module, OnnxModel)
    return checked.module
