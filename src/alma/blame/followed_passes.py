"""Run a model on clean, naturally changed and attacked inputs, and follow its tensors."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.blame.distortion import Distortion
from alma.blame.tensor_flow import INPUT, OUTPUT, Flow, FlowPoint, Visit, at_boundaries
from alma.errors import tolerating
from alma.model import Tracer
from alma.rows import derive_seed, generator_for


@dataclass(frozen=True)
class Followed:
    """One attacked pass."""

    inputs: Tensor
    at: dict[FlowPoint, Distortion]
    clean_end: Tensor
    damage: float


class Passes:
    """The passes over one batch of at least two rows. Each row has the same noise in all."""

    def __init__(
        self, tracer: Tracer, clean: Tensor, indices: Sequence[int], natural: Sequence[Tensor]
    ) -> None:
        self._tracer, self._clean, self._natural = tracer, clean, natural
        self._indices = [*indices, indices[0]]
        self.flow = Flow()
        # Another number of rows shows which axis of each tensor is the batch.
        self._run(clean[[0, 1, 0] if len(clean) == 2 else [0, 1]], self.flow.visit, self.flow)

    def follow(
        self,
        attacks: Sequence[Tensor],
        points: Collection[FlowPoint],
        most_values: int | None = None,
    ) -> list[Followed]:
        at, count = dict[FlowPoint, Distortion](), len(self._clean)

        def begin(point: FlowPoint, tensor: Tensor) -> None:
            axis = self.flow.batch_axis(point, tensor) if point in points else None
            if axis is not None and tensor.numel() and tensor.shape[axis] % count == 0:
                at[point] = Distortion(tensor, axis, count, most_values)

        clean_end = self._run(self._clean, begin)
        for inputs in self._natural:
            self._run(inputs, _each(at, Distortion.add_natural))
        self._weigh(at, attacks[0])
        followed = []
        for inputs in attacks:
            own = {point: copy.copy(distortion) for point, distortion in at.items()}
            end = self._run(inputs, _each(own, Distortion.set_attacked))
            followed.append(Followed(inputs, own, clean_end, _distance(end, clean_end)))
        return followed

    def effect(self, attack: Followed, sizes: dict[FlowPoint, float]) -> float:
        """Bring the distortion down to `sizes`, and see how many times less the output moves."""

        def reduce(point: FlowPoint, tensor: Tensor) -> None:
            if point in sizes:
                attack.at[point].reduce(tensor, sizes[point])

        if not sizes:
            return 1.0
        left = _distance(self._run(attack.inputs, reduce, only=sizes), attack.clean_end)
        return 1.0 if left == attack.damage else attack.damage / left if left else math.inf

    def _weigh(self, at: dict[FlowPoint, Distortion], attacked: Tensor) -> None:
        """Find how much the output depends on each value, by one gradient of a random probe."""
        zero = torch.zeros((), device=self._tracer.device, requires_grad=True)

        def watch(point: FlowPoint, tensor: Tensor) -> None:
            if point not in at or not torch.is_grad_enabled() or tensor.is_inference():
                return
            # Only touch tensors that vary with the input: a constant one may be a view of a weight.
            if not tensor.requires_grad and all(tensor.stride()) and at[point].varies():
                tensor.add_(zero)  # the graph starts again after a look-up that cut it
            if tensor.requires_grad:
                tensor.register_hook(at[point].set_gradient)

        # Half of the rows are attacked, since the attack may activate units that have no gradient
        # on clean inputs.
        inputs = self._clean.clone()
        inputs[1::2] = attacked[1::2]
        # Without a gradient, every value counts alike.
        with tolerating(RuntimeError), torch.enable_grad():
            end = self._run(inputs, watch)
            probe = torch.randn(end.shape, generator=generator_for("blame")).to(end)
            torch.autograd.grad((end * probe).sum(), zero)  # grad_outputs would import SymPy

    def _run(
        self,
        inputs: Tensor,
        visit: Visit,
        flow: Flow | None = None,
        only: Collection[FlowPoint] = (),
    ) -> Tensor:
        tracer, inputs = self._tracer, inputs.to(self._tracer.device, copy=True)
        indices = self._indices[: len(inputs)]
        visit(INPUT, inputs)
        with at_boundaries(tracer, visit, only):
            ends = tracer.on(indices).trace(inputs, tracer.searched, seeds_for(indices), flow).ends
        if tracer.searched.output:
            visit(OUTPUT, ends[0])
        return torch.cat([end.flatten().float() for end in ends])


def seeds_for(indices: Sequence[int]) -> list[int]:
    return [derive_seed("blame", index) for index in indices]


def _each(at: dict[FlowPoint, Distortion], method: Callable[[Distortion, Tensor], None]) -> Visit:
    return lambda point, tensor: method(at[point], tensor) if point in at else None


def _distance(end: Tensor, clean_end: Tensor) -> float:
    """Values that the clean pass already leaves undefined do not count."""
    change = torch.where(clean_end.isfinite(), end - clean_end, 0)
    return float(change.norm().nan_to_num(math.inf, math.inf))
