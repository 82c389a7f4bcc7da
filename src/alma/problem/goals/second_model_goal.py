"""What the goals share that pass the autoencoder's output through another model."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Trace, Tracer, Wanted
from alma.model.second_model import SecondModel
from alma.problem.goals.goal import Clean, Goal


class SecondModelGoal(Goal):
    is_set_against_no_model = True
    wanted = Wanted(ends_in_readings=True)
    reads_features = False
    """Whether a model from a hub is to give its inner layers, and not its answer."""
    second_model: str
    """Identifies its weights, once it is loaded."""
    _second: SecondModel | None = None
    _module: nn.Module

    def __init__(self, model: Any, threshold: float | None = None) -> None:
        super().__init__(threshold)
        self._given = model

    @property
    def given(self) -> Any:
        return self._given

    @property
    def second(self) -> SecondModel:
        assert self._second is not None
        return self._second

    @property
    def modules(self) -> Sequence[nn.Module]:
        return [self._second.module] if self._second else []

    def using(self, second: SecondModel) -> Self:
        goal = copy.copy(self)
        goal._second, goal.second_model = second, second.digest
        goal._module = second.module  # so that a run notices a change to its code
        return goal

    def fitted(self, tracer: Tracer, samples: Samples) -> Self:
        if tracer.encoder_only or tracer.model.hints.returns_score:
            raise AlmaError(
                f"The goal {self.name} needs the decoder's output and its gradient. Leave out "
                "--encoder-only, and for a DiffAE add --option gradient=true."
            )
        goal = copy.copy(self)
        goal.notes = (f"The second model is {self.second.name}, in evaluation mode.",)
        return goal

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        if attacked.returned is None:  # a pass that ended at the latent
            return ()
        return self.readings_of(self.second(attacked.output))

    def readings_of(self, returned: list[Tensor]) -> tuple[Tensor, ...]:
        raise NotImplementedError
