"""Rewrite a graph that is tied to one size of batch, so that it takes any.

These are guesses. The caller compares the result with the graph as it was.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from alma.deployed.onnx.node import Node
from alma.deployed.onnx.program import Program, Step

Shape = tuple[int, ...]


def widen(program: Program, narrow: Mapping[str, Tensor], wide: Mapping[str, Tensor]) -> None:
    """Change the program's nodes. `narrow` is one batch of its own size, and `wide` several."""
    shapes = {name: tuple(tensor.shape) for name, tensor in narrow.items()}
    batch = len(next(iter(narrow.values())))

    def note(step: Step, values: dict[str, Any]) -> None:
        shapes.update({name: tuple(values[name].shape) for name in step.outputs})

    def adjust(step: Step, node: Node, inputs: tuple[Any, ...]) -> None:
        before = shapes[step.inputs[0]]
        grown = [axis for axis, side in enumerate(before) if inputs[0].shape[axis] != side]
        if not grown:
            return
        if "DynamicQuantize" in step.operator:
            node.settings["batch_axis"] = grown[0]
        elif step.operator == "Reshape" and len(inputs) == 1:
            after = list(shapes[step.outputs[0]])
            after[_batch_axis(before, grown[0], after, batch)] = -1
            node.plain[1] = after
        elif step.operator == "Expand" and len(inputs) == 1:
            node.plain[1][grown[0] - len(before)] = 1
        elif step.operator == "Resize" and len(node.plain) == 4 and node.plain[3]:
            _leave_the_batch_alone(node, len(before))

    program.run(narrow, hooks=False, watcher=note)
    for step in program.steps:
        if step.operator == "Expand":
            _keep_one_row(step.node, batch)
    with ExitStack() as hooks:
        for step in program.layers():
            if step.inputs:
                hooks.enter_context(step.node.register_forward_pre_hook(partial(adjust, step)))
        program.run(wide)


def _batch_axis(before: Shape, axis: int, after: Sequence[int], batch: int) -> int:
    """Return the axis that holds the batch after a reshape. Before, `axis` held it."""
    first = math.prod(before[:axis])
    last = first * before[axis] // batch
    starts = [math.prod(after[:place]) for place in range(len(after))]
    within = [place for place, start in enumerate(starts) if first <= start <= last]
    for place in within:
        if after[place] == batch:
            return place
    # It is merged with heads or with time, and never with the features, which come last.
    if within and within[0] < len(after) - 1:
        return within[0]
    return max((place for place, start in enumerate(starts) if start < first), default=0)


def _keep_one_row(expand: Node, batch: int) -> None:
    """A recurrent layer's first state is stored once for each input, and expands only from one."""
    stored = getattr(expand, "input_0", None)
    if stored is not None and stored.unique().numel() == 1:
        rows = [slice(1 if side == batch else None) for side in stored.shape]
        expand.keep(0, stored[tuple(rows)].clone())


def _leave_the_batch_alone(resize: Node, rank: int) -> None:
    axes = resize.settings.get("axes") or list(range(rank))
    if axes[0] == 0:
        resize.settings["axes"] = axes[1:]
        resize.plain[3] = resize.plain[3][1:]
