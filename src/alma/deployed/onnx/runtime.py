"""ONNX Runtime on the CPU, with tensors in and out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import onnxruntime
import torch
from onnx import ModelProto, helper
from torch import Tensor

from alma.deployed.onnx.tensors import from_array

_ONLY_FATAL_LOGS = 4


class Runtime:
    """A session of `model`.

    `drawn` are outputs of random nodes, with their types. They become inputs, because the runtime's
    own draws cannot be repeated. With `exposed` values as further outputs, nothing is optimised.
    """

    def __init__(
        self,
        model: ModelProto,
        drawn: Mapping[str, int] | None = None,
        exposed: Collection[str] = (),
    ) -> None:
        if drawn or exposed:
            model = _opened(model, drawn or {}, exposed)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL_LOGS  # errors are raised as well as logged
        options.intra_op_num_threads = torch.get_num_threads()
        # Its threads would otherwise keep the cores busy while PyTorch needs them.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if exposed:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
        )
        self._types = {given.name: given.type.tensor_type.elem_type for given in model.graph.input}

    def run(self, feeds: Mapping[str, Tensor], names: Sequence[str]) -> list[Tensor]:
        arrays = {}
        for name, tensor in feeds.items():
            kind = helper.tensor_dtype_to_np_dtype(self._types[name])
            arrays[name] = tensor.detach().cpu().numpy().astype(kind, order="C")
        return [from_array(array) for array in self._session.run(list(names), arrays)]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A session cannot be copied, and never changes."""
        return self


def _opened(model: ModelProto, drawn: Mapping[str, int], exposed: Collection[str]) -> ModelProto:
    opened = ModelProto()
    opened.CopyFrom(model)
    graph = opened.graph
    for place in reversed(range(len(graph.node))):
        if drawn.keys() & graph.node[place].output:
            del graph.node[place]
    for name, element in drawn.items():
        graph.input.append(helper.make_tensor_value_info(name, element, None))
    for name in sorted(set(exposed) - {output.name for output in graph.output}):
        graph.output.add().name = name
    return opened
