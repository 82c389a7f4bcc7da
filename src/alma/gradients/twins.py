"""Differentiable stand-ins, called *twins*, for the model's tensors that have no gradient.

A detached tensor's twin is the same tensor with its graph. A mask's is a sigmoid, and that of an
argmax's indices is a softmax over the options. They last for one pass.
"""

from typing import Any

from torch import Tensor

from alma.gradients.choices import Choice, SortedIndices
from alma.gradients.pooling import Pooling
from alma.gradients.sites import Key, Sites
from alma.gradients.tensor_notes import TensorNotes
from alma.model.nested import map_tensors

Twin = Tensor | Choice | SortedIndices | Pooling


class Twins(TensorNotes[Twin]):
    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self.sites = sites
        self.dense: TensorNotes[Tensor] = TensorNotes()
        """For values picked by top-k: the whole tensor that they were picked from."""
        self.winners: TensorNotes[tuple[Choice, int]] = TensorNotes()
        """For the values of a max or min: the soft choice of the winner, and its dimension."""

    def is_live(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on the input. Weights are frozen, so no other has a graph."""
        return tensor.requires_grad or self.get(tensor) is not None

    def is_replaced(self, tensor: Tensor) -> bool:
        """Whether an operation must read a twin or a copy of `tensor`, to keep a gradient."""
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
        """Return `tensor` without its graph, and keep the original as the twin."""
        hidden = tensor.detach()
        self.put(hidden, tensor)
        return hidden

    def move(self, source: Tensor, target: Tensor) -> None:
        """Give `target` the twin of `source`, or none if that has none."""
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

    def as_choice(self, tensor: Tensor) -> Choice | Tensor:
        """Return the `Choice` that made these indices, or else the tensor itself."""
        twin = self.get(tensor)
        if isinstance(twin, SortedIndices):
            if tensor.shape[twin.dim] != 1:
                raise ValueError("several winners are not one choice")
            return twin.as_choice(tensor)
        if isinstance(twin, Choice):
            return twin
        return tensor

    def as_numbers(self, nested: Any) -> Any:
        """Replace each mask or index in `nested` by its smooth value, if it has one."""
        return map_tensors(self._as_number, nested)

    def _as_number(self, tensor: Tensor) -> Tensor:
        choice = self.as_choice(tensor)
        if isinstance(choice, Choice):
            return choice.as_number()
        twin = self.get(tensor)
        if isinstance(twin, Tensor):
            return twin
        return tensor
