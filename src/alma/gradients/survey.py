"""Watch a clean and a noisy pass, to learn which places block the gradient and where they are."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor, nn

from alma.gradients.sites import Blocked, Key, Movement, Relaxation, Sites, typical_movement
from alma.model import nested
from alma.model.layout import hookable
from alma.results import Blocker

_PLUMBING = (str(Path(torch.__file__).parent), str(Path(__file__).parent), nested.__file__)


class Survey(Sites):
    """The sites of a diagnosis. Run a clean pass, call `start_noisy_pass`, and run a noisy one."""

    def __init__(self) -> None:
        super().__init__({}, Relaxation(torch.ones(1)), wants_curves=True)
        self.candidates: dict[Key, Blocker] = {}
        self.reached: set[Key] = set()
        """The candidates that a backward pass came through."""
        self._clean: dict[Key, Tensor] = {}
        self._noisy = False
        self._modules: list[str] = []

    def start_noisy_pass(self) -> None:
        self._noisy = True
        self._modules.clear()

    def width(
        self, key: Key, value: Tensor, movement: Movement, blocked: Blocked | None
    ) -> Tensor | None:
        value = value.detach()
        if not self._noisy:
            self._clean.setdefault(key, value.clone())
            return None if blocked else typical_movement(value)
        clean, moved = self._clean.get(key), 0.0
        if clean is not None and clean.shape == value.shape:
            moved = float(movement(clean, value).nan_to_num(0, 0, 0).square().mean().sqrt())
        moved = moved or float(typical_movement(value))
        if blocked and not blocked(moved):
            return None
        self.movements[key] = moved
        return value.new_tensor(2 * moved)

    def used(self, key: Key, kind: str, result: Tensor) -> None:
        if self._noisy and result.requires_grad:
            module = self._modules[-1] if self._modules else ""
            self.candidates.setdefault(key, Blocker(kind, key[0], module, _source_line(), True))
            result.register_hook(lambda gradient: self._reach(key, gradient))

    def _reach(self, key: Key, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.any():
            self.reached.add(key)

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Keep track of which module is running."""

        def leave(*_: object) -> None:
            self._modules.pop()

        with ExitStack() as hooks:
            for name, module in hookable(model):

                def enter(*_: object, name: str = name) -> None:
                    self._modules.append(name)

                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(leave))
            yield


def _source_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and (
        frame.f_code.co_filename.startswith(_PLUMBING) or "contextlib" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").startswith("alma.model"):
        return ""
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
