"""A goal that the user gives as a function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from alma.goals.goal import Clean, Goal, one_per_input
from alma.model import Trace


class Function(Goal):
    """Raise `function(model, attacked, clean)`, which returns one value per input."""

    def __init__(self, function: Callable[..., Tensor], threshold: float | None = None) -> None:
        super().__init__(threshold)
        self.function, self.name = function, getattr(function, "__name__", "custom")

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        model = _Model(attacked, clean)
        value = self.function(model, *model.inputs)
        return (one_per_input(value, clean, f"The goal {self.name}"),)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return attacked.readings[0]


class _Model:
    """Reconstructs like the `Autoencoder`, without repeating a pass that is already made."""

    def __init__(self, attacked: Trace, clean: Clean) -> None:
        self._passes, self._tracer = (attacked, clean), clean.tracer
        self._model = clean.tracer.model
        # Copies, here and below, because the function may work in place.
        self.inputs = attacked.input.clone(), clean.input.clone()

    def __call__(self, inputs: Tensor) -> Tensor:
        for known, made in zip(self.inputs, self._passes, strict=True):
            if inputs is known and not known._version:
                return made.output.clone()
        return self._tracer.run(inputs)[0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model if hasattr(self._model, name) else self._model.module, name)
