"""A graph's random draws, made before the pass so that ONNX Runtime can be given the same ones."""

from collections.abc import Mapping
from typing import Any

import torch
from onnx import ModelProto, TensorProto, shape_inference
from torch import Tensor

from alma.deployed.onnx.batches import parts_of
from alma.deployed.onnx.program import Kind, Program, Step
from alma.model.restore import private_randomness


class Draws:
    def __init__(self, model: ModelProto, program: Program) -> None:
        names = [step.outputs[0] for step in program.steps if step.kind is Kind.DRAW]
        values = shape_inference.infer_shapes(model).graph.value_info if names else []
        known = {value.name: value.type.tensor_type.elem_type for value in values}
        self.types = {name: known.get(name) or TensorProto.FLOAT for name in names}
        self._found: dict[torch.Size, dict[str, Tensor]] = {}

    def made(self, program: Program, feeds: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
        """Draw for `count` batches at once, so that an input's noise is the same in any batch."""
        if not self.types:
            return {}
        examples = self._examples(program, parts_of(feeds, count)[0])
        device = next(iter(feeds.values())).device
        drawn = {}
        for step in program.steps:
            if step.kind is Kind.DRAW:
                like = examples[step.outputs[0]].to(device)
                if count > 1:
                    like = torch.cat([torch.atleast_1d(like)] * count)
                drawn[step.outputs[0]] = step.node.function(like, **step.node.settings)
        return drawn

    def _examples(self, program: Program, feeds: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a tensor like each draw. Only a pass can tell their shapes."""
        [given] = feeds.values()
        shape = given.shape
        if shape not in self._found:
            examples = {}

            def note(step: Step, values: dict[str, Any]) -> None:
                if step.kind is Kind.DRAW:
                    examples[step.outputs[0]] = values[step.outputs[0]]

            with torch._C.DisableTorchFunction(), torch.no_grad(), private_randomness(given.device):
                program.run(feeds, hooks=False, watcher=note)
            self._found[shape] = examples
        return self._found[shape]
