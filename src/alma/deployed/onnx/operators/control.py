"""Branches and loops. Each is given its own inputs, and then all that its bodies read outside."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from alma.deployed.onnx.operators.shapes import single
from alma.deployed.onnx.tensors import Unsupported


class Body(Protocol):
    own_inputs: int

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...


def branch(
    condition: bool, *outside: Tensor, then_branch: Body, else_branch: Body
) -> tuple[Tensor, ...]:
    if single(condition):
        return tuple(then_branch.run(outside))
    return tuple(else_branch.run(outside))


def loop(
    most_turns: int | None, condition: bool | None, *others: Tensor, body: Body
) -> tuple[Tensor, ...]:
    count = body.own_inputs - 2
    state = others[:count]
    outside = others[count:]
    device = others[0].device if others else None
    turns = itertools.count() if most_turns is None else range(single(most_turns))
    goes_on = torch.tensor(True if condition is None else condition, device=device)
    collected = []
    for turn in turns:
        if condition is not None and not goes_on:
            break
        number = torch.tensor(turn, device=device)
        goes_on, *returned = body.run([number, goes_on, *state, *outside])
        state = tuple(returned[:count])
        collected.append(returned[count:])
    if not collected:
        raise Unsupported("a loop that takes no turn")
    return *state, *map(torch.stack, zip(*collected, strict=True))


OPERATORS: dict[str, Callable[..., Any]] = {"If": branch, "Loop": loop}
