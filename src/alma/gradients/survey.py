"""Watch a clean and a noisy pass, to learn which places block the gradient and where they are."""

from collections import Counter

import torch
from torch import Tensor, nn

from alma.gradients import places
from alma.gradients.blocker import Blocker
from alma.gradients.sites import (
    Blocked,
    Key,
    Measured,
    Movement,
    OutsideStep,
    Relaxation,
    Sites,
    typical_movement,
)


class Survey(Sites):
    """Measures how far noise moves each operation's input, and collects the possible blockers.

    Run a clean pass, call `start_noisy_pass`, and run a noisy one.
    """

    def __init__(self, model: nn.Module, irregular: bool = False) -> None:
        super().__init__(Measured(irregular=irregular), Relaxation(torch.ones(1)), True)
        self.candidates: dict[Key, Blocker] = {}
        self.reached: set[Key] = set()
        """The candidates that a backward pass came through."""
        self.closed: dict[Key, Blocker] = {}
        """Where a tensor left PyTorch, or a part ran that we cannot see into."""
        self.left: dict[Key, Tensor] = {}
        self.returned: dict[Key, list[tuple[Tensor, Tensor]]] = {}
        """For each step outside PyTorch: what went in, and what came out."""
        self.branches = False
        """Whether the data decides which operations run, or their shapes."""
        self._model, self._noisy = model, False
        self._clean: dict[Key, list[Tensor]] = {}
        self._visits: Counter[Key] = Counter()
        self._moved: dict[Key, list[float]] = {}

    def start_noisy_pass(self) -> None:
        self._noisy = True

    def width(
        self, key: Key, value: Tensor, movement: Movement, blocked: Blocked | None
    ) -> Tensor | None:
        value = value.detach()
        if not self._noisy:
            self._clean.setdefault(key, []).append(value.clone())
            return None if blocked else typical_movement(value)
        # If the model branches or loops over its batch, all the calls from one place share a key.
        visit, moved = self._visits[key], 0.0
        self._visits[key] += 1
        for clean in self._clean.get(key, [])[visit : visit + 1]:
            if clean.shape == value.shape:
                moved = float(movement(clean, value).nan_to_num(0, 0, 0).square().mean().sqrt())
        seen = self._moved.setdefault(key, [])
        seen += [moved] if moved else []
        moved = sum(seen) / len(seen) if seen else float(typical_movement(value))
        if blocked and not blocked(moved):
            return None
        self.measured.movements[key] = moved
        return value.new_tensor(2 * moved)

    def used(self, key: Key, kind: str, result: Tensor) -> None:
        if self._noisy and result.requires_grad:
            if key not in self.candidates:
                self.candidates[key] = self.closed.get(key) or self._blocker(key, kind)
            result.register_hook(lambda gradient: self._reach(key, gradient))

    def leaves(self, key: Key, tensor: Tensor) -> Tensor | None:
        self.left[key] = tensor.detach().clone()
        self.hides(key)
        return None

    def arrives(self, key: Key, source: Tensor, result: Tensor) -> OutsideStep | None:
        self.returned.setdefault(key, []).append((source.flatten(), result.flatten()))
        return None

    def hides(self, key: Key) -> None:
        if key not in self.closed:
            self.closed[key] = self._blocker(key, "opaque")

    def decides(self) -> None:
        self.branches = self.branches or not places.in_pytorch_itself()

    def _blocker(self, key: Key, kind: str) -> Blocker:
        return Blocker(kind, key[0], *places.in_words(self._model), True)

    def _reach(self, key: Key, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.any():
            self.reached.add(key)
