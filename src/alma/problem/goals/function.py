"""A goal that the user gives as a function."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.errors import AlmaError, first_line, raise_if_out_of_memory
from alma.gradients.passes import repaired_trace
from alma.gradients.sites import Measured, Relaxation, Sites
from alma.model import Trace, Tracer
from alma.problem.goals.built_in import BUILT_IN
from alma.problem.goals.goal import Clean, Goal, one_per_input
from alma.rows import normal_rows


class Function(Goal):
    """Raise `function(model, attacked, clean)`, which returns one value per input."""

    def __init__(self, function: Callable[..., Tensor], threshold: float | None = None) -> None:
        super().__init__(threshold)
        name = getattr(function, "__name__", "custom")
        # Stored runs identify a goal by its name, so this must differ from those of alma's own.
        self.function, self.name = function, f"{name}()" if name in BUILT_IN else name

    def fitted(self, tracer: Tracer, samples: Samples) -> Goal:
        """Check the function by itself, apart from whatever blocks the model's own gradient."""
        clean = self.tried(tracer, samples)
        # Off the clean input, where a cosine or a ratio of distances may rightly be undefined.
        noise = normal_rows(clean.input.shape[1:], clean.indices, "goal").to(clean.input)
        nudged = clean.input + 0.01 * noise * (clean.input.std(correction=0) + 0.01)
        with torch.no_grad():
            nudged = nudged.clamp(0, 1) if samples.bounded else nudged
            passed = clean.tracer.trace(nudged, self.wanted, clean.seeds)
        with clean.tracer.noise(clean.seeds), torch.inference_mode(False), torch.enable_grad():
            inputs, output = (t.clone().requires_grad_() for t in (nudged, passed.output))
            (value,) = self.read(replace(passed, input=inputs, ends=(output,)), clean)
        if passed.output.isfinite().all() and not (value + clean.score).isfinite().all():
            raise AlmaError(
                f"The goal {self.name} gave NaN or infinity at or near a clean input. Make it "
                "finite there, as by adding 1e-12 inside a logarithm or to a divisor."
            )
        if not (value.requires_grad or _repairable(self, clean, nudged)):
            raise AlmaError(
                f"The goal {self.name} has no gradient. Compute it from `attacked` with PyTorch "
                "operations, without .item(), .numpy() or torch.tensor(...)."
            )
        return self

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        model = _Model(attacked, clean)
        try:
            value = self.function(model, *model.inputs)
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise_if_out_of_memory(error)
            raise AlmaError(
                f"The goal {self.name} failed ({first_line(error)}). It is called as (model, "
                "attacked, clean), and must use PyTorch operations, which have a gradient."
            ) from error
        return (one_per_input(value, clean, f"The goal {self.name}"),)

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        return attacked.readings[0]


def _repairable(goal: Function, clean: Clean, nudged: Tensor) -> bool:
    """Whether the repairs find a gradient, as they do through a count or a `detach`."""
    wanted = replace(goal.wanted, read=partial(goal.read, clean=clean))
    sites = Sites(Measured(), Relaxation.even(nudged), wants_curves=False)
    with torch.inference_mode(False), torch.enable_grad():
        inputs = nudged.clone().requires_grad_()
        trace = repaired_trace(clean.tracer, inputs, wanted, clean.seeds, sites)
    return trace.readings[0].requires_grad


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
