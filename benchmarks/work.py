"""Count work from outside alma, so that a target does not depend on the machine's load."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor, nn

Result = TypeVar("Result")


def allowed(steps: int) -> float:
    """Return the work that `steps=` may cost, with examining the model and scoring."""
    return 1.1 * steps + 4


def counted(model: nn.Module, inputs: Tensor, work: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `work`, and its cost in forward and backward passes of `inputs`.

    The unit is a value that a layer with weights returns. In a pass whose input needs a gradient,
    it counts twice.
    """
    values, each = 0, 1

    def begin(model: nn.Module, arguments: tuple) -> None:
        nonlocal each
        each = 2 if arguments[0].requires_grad else 1

    def count(layer: nn.Module, arguments: tuple, output: Tensor | tuple) -> None:
        nonlocal values
        first = output[0] if isinstance(output, tuple) else output
        values += each * first.numel()

    layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    hooks.append(model.register_forward_pre_hook(begin))
    try:
        model(inputs.clone().requires_grad_())
        one_step, values = values, 0
        return work(), values / one_step
    finally:
        for hook in hooks:
            hook.remove()
