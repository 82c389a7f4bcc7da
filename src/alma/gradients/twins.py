"""The twins of one pass: what the gradient follows where the model's own tensors have none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from alma.gradients.choices import Choice, SortedIndices
from alma.gradients.curves import ELEMENTWISE
from alma.gradients.pooling import Pooling
from alma.gradients.sites import Key, Site, Sites
from alma.gradients.tensor_notes import TensorNotes
from alma.model.nested import tensors_in

Twin = Tensor | Choice | SortedIndices | Pooling


@dataclass(frozen=True)
class Operation:
    name: str
    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    site: Site


class Twins(TensorNotes[Twin]):
    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self.sites = sites
        self.dense: TensorNotes[Tensor] = TensorNotes()
        """For values picked by top-k: the whole tensor that they were picked from."""
        self.winners: TensorNotes[tuple[Choice, int]] = TensorNotes()
        """For the values of a max or min: who won, and along which dimension."""

    def is_live(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on the input. The weights are frozen, so only those do."""
        return tensor.requires_grad or self.get(tensor) is not None

    def is_replaced(self, tensor: Tensor) -> bool:
        """Whether an operation must read something else for its gradient to arrive."""
        return self.get(tensor) is not None or tensor.is_inference()

    def is_discrete(self, tensor: Tensor) -> bool:
        return not tensor.is_floating_point() and self.get(tensor) is not None

    def live(self, tensor: Tensor) -> Tensor:
        """Return a floating-point tensor with its graph, and any other as it is."""
        twin = self.get(tensor)
        if isinstance(twin, Tensor) and tensor.is_floating_point():
            return twin
        return tensor.clone() if tensor.is_inference() else tensor

    def hide(self, tensor: Tensor) -> Tensor:
        hidden = tensor.detach()
        self.put(hidden, tensor)
        return hidden

    def move(self, source: Tensor, target: Tensor) -> None:
        twin = self.get(source)
        if twin is None:
            self.drop(target)
        else:
            self.put(target, twin)

    def blend(self, key: Key | None, kind: str, exact: Tensor, soft: Tensor) -> Tensor:
        """Give `exact` the derivative of `soft`: directly if it is a float, or else as a twin."""
        dtype = exact.dtype if exact.is_floating_point() else soft.dtype
        soft = soft.to(dtype).expand_as(exact)
        value = exact.detach().to(dtype)
        if self.sites.relaxation.softness:
            value = value.lerp(soft.detach(), self.sites.relaxation.softness)
        blended = value + (soft - soft.detach())
        if key is not None:
            self.sites.used(key, kind, blended)
        if exact.is_floating_point():
            return blended
        self.put(exact, blended)
        return exact

    def carry_dense(self, op: Operation, result: Tensor) -> None:
        """Follow picked values through functions such as ReLU, on the whole tensor too."""
        dense = (
            self.dense.get(self.live(op.args[0])) if op.name in ELEMENTWISE and op.args else None
        )
        if dense is not None and next(tensors_in((op.args[1:], op.kwargs)), None) is None:
            self.dense.put(result, op.func(dense, *op.args[1:], **op.kwargs))
