"""The twins of one pass: what the gradient follows where the model's own tensors have none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from alma.gradients.choices import Choice, Ranking
from alma.gradients.curves import ELEMENTWISE
from alma.gradients.notes import Notes
from alma.gradients.sites import Key, Site, Sites
from alma.model.nested import tensors_in

Twin = Tensor | Choice | Ranking


@dataclass(frozen=True)
class Operation:
    name: str
    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    site: Site


class Twins(Notes[Twin]):
    def __init__(self, sites: Sites) -> None:
        super().__init__()
        self.sites = sites
        self.dense: Notes[Tensor] = Notes()
        """For values picked by top-k: the whole tensor that they were picked from."""
        self.winners: Notes[tuple[Choice, int]] = Notes()
        """For the values of a max or min: who won, and along which dimension."""
        self._exports: list[Tensor] = []

    def is_live(self, tensor: Tensor) -> bool:
        """Whether `tensor` depends on the input. The weights are frozen, so only those do."""
        return tensor.requires_grad or self.get(tensor) is not None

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

    def note_export(self, tensor: Tensor) -> None:
        if tensor.is_floating_point() and tensor.numel() > 2:
            self._exports.append(self.live(tensor))

    def reconnect_imports(self, inputs: Sequence[Tensor]) -> None:
        """Join a tensor that comes back from NumPy to the one that left, if it resembles it."""
        for exported in list(self._exports):
            for tensor in inputs:
                fresh = not self.is_live(tensor) and not isinstance(tensor, nn.Parameter)
                if fresh and tensor.numel() == exported.numel() and self._join(exported, tensor):
                    self._exports = [other for other in self._exports if other is not exported]
                    break

    def _join(self, exported: Tensor, imported: Tensor) -> bool:
        with torch.inference_mode(False), torch.enable_grad():
            source = exported.reshape(imported.shape).to(imported.device)
            pair = torch.stack([source.detach().flatten(), imported.flatten().to(source.dtype)])
            covariance = pair.cov()
            if not covariance[0, 1].square() > 0.25 * covariance[0, 0] * covariance[1, 1]:
                return False
            slope = covariance[0, 1] / covariance[0, 0]
            value = imported.clone() if imported.is_floating_point() else imported.to(source.dtype)
            twin = value + (slope * (source - source.detach())).to(value.dtype)
            self.sites.used(("numpy", len(self._exports)), "cut", twin)
            self.put(imported, twin)
        return True
