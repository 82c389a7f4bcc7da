"""Compare a graph's PyTorch form with ONNX Runtime: as a whole, and then node by node.

One value that rounds the other way can change all that follows it, so no tolerance on the output
of a quantised graph is sound. Node by node there is one: each is given the runtime's own inputs,
and may be off by a single step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alma.deployed.onnx.batches import Run
from alma.deployed.onnx.program import Program, Step
from alma.deployed.onnx.protos import is_quantised
from alma.deployed.onnx.runtime import Runtime
from alma.deployed.onnx.tensors import Unsupported
from alma.errors import first_line, raise_if_out_of_memory
from alma.rows import generator_for

Trials = Sequence[Mapping[str, Tensor]]

_NOISE_LEVELS = (0.03, 0.5)
"""As shares of the inputs' spread."""
_SINGLE = 1e-4
"""The most that float32's rounding explains, as a share of the largest value."""
_ONE_NODE = 1e-3
"""The same for a node alone. The runtime approximates some curves, and sums may cancel."""
_COARSE = 0.03
"""The same in half precision, or where a node quantises inside and returns floats."""


class _Differs(Exception):
    pass


def on_and_around(inputs: Tensor) -> list[Tensor]:
    """Return the batch, and noisy ones like it, which wake parts that the inputs leave idle."""
    spread = float(inputs.double().std(correction=0)) or 1.0
    draws = generator_for("onnx")
    noises = (level * torch.randn(inputs.shape, generator=draws) for level in _NOISE_LEVELS)
    return [inputs, *(inputs + spread * noise.to(inputs) for noise in noises)]


def agree_throughout(program: Program, served: Run, trials: Trials) -> bool:
    for feeds in trials:
        try:
            computed = program.run(feeds, hooks=False)
        except Exception as error:  # `first_difference` meets it again, and names the node
            raise_if_out_of_memory(error)
            return False
        if not are_alike(computed, served(feeds), is_exact=True):
            return False
    return True


def are_alike(computed: Sequence[Tensor], expected: Sequence[Tensor], is_exact: bool) -> bool:
    for ours, theirs in zip(computed, expected, strict=True):
        if ours.shape != theirs.shape:
            return False
        gaps = _gaps(ours, theirs)
        if is_exact and _largest(gaps) > _SINGLE * _size(theirs):
            return False
        if not is_exact and gaps.mean() > _COARSE * theirs.double().std(correction=0):
            return False
    return True


def first_difference(
    program: Program, exposed: Runtime, trials: Trials, has_halves: bool
) -> str | None:
    """Describe the first node that fails, or differs by more than its rounding."""
    names = [name for step in program.steps for name in step.outputs]
    expected: dict[str, Tensor] = {}

    def compare(step: Step, values: dict[str, Any]) -> None:
        for name in step.outputs:
            ours = torch.as_tensor(values[name])
            if cause := _difference(step, ours, expected[name], has_halves):
                raise _Differs(f"{step.described}, where {cause}")
            if not step.follows_from_shapes:
                values[name] = expected[name].to(ours)

    for feeds in trials:
        expected.update(zip(names, exposed.run(feeds, names), strict=True))
        try:
            program.run(feeds, hooks=False, watcher=compare)
        except _Differs as difference:
            return str(difference)
        except Exception as error:
            raise_if_out_of_memory(error)
            return failure(error)
    return None


def failure(error: Exception) -> str:
    """Describe an error of the form, with the node that `Program.run` noted on it."""
    node = getattr(error, "__notes__", ["a node"])[0]
    if isinstance(error, Unsupported):
        return f"{node}, with {error}"
    return f"{node}, which fails in PyTorch ({first_line(error)})"


def _difference(step: Step, ours: Tensor, theirs: Tensor, has_halves: bool) -> str | None:
    if ours.shape != theirs.shape:
        return (
            f"alma computes the shape {tuple(ours.shape)}, and ONNX Runtime {tuple(theirs.shape)}"
        )
    rounds = is_quantised(step.operator)
    if theirs.is_floating_point():
        allowed = (_COARSE if rounds or has_halves else _ONE_NODE) * _size(theirs)
    elif rounds:
        allowed = 1
    elif ours.is_floating_point():  # a sum of integers, which float32 holds only nearly
        allowed = _SINGLE * _size(theirs)
    else:
        allowed = 0
    gap = _largest(_gaps(ours, theirs))
    if gap <= allowed:
        return None
    return f"alma and ONNX Runtime differ by {gap:.3g} in values of up to {_size(theirs):.3g}"


def _gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    ours = ours.cpu().double()
    theirs = theirs.cpu().double()
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return (ours - theirs).abs().nan_to_num(torch.inf).masked_fill(same, 0)


def _size(values: Tensor) -> float:
    """Return the largest finite value, and no less than what an approximate curve loses near 0."""
    return max(_largest(values.cpu().double().nan_to_num(0, 0, 0).abs()), 1e-3)


def _largest(values: Tensor) -> float:
    return float(values.max()) if values.numel() else 0.0
