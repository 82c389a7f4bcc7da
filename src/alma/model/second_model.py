"""A model that reads an autoencoder's output, such as a classifier."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from alma.errors import AlmaError, first_line, raise_if_out_of_memory
from alma.model.fingerprints import weights_digest
from alma.model.nested import tensors_in


@dataclass(frozen=True)
class SecondModel:
    module: nn.Module
    name: str
    call: Callable[[Tensor], Any]
    """The module, with whatever prepares its input."""
    classes: tuple[str, ...] = ()
    is_embedding: bool = False
    is_ours: bool = False
    """Whether alma built it, and so may move it to the autoencoder's device."""

    @property
    def digest(self) -> str:
        return weights_digest(self.module.state_dict())

    def __call__(self, outputs: Tensor) -> list[Tensor]:
        """Return the tensors that it gives, each with a row for each input."""
        weights = (weight for weight in self.module.parameters() if weight.is_floating_point())
        try:
            # A copy, because it may work in place.
            returned = self.call(outputs.to(next(weights, outputs), copy=True))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise_if_out_of_memory(error)
            raise AlmaError(
                f"{self.name} failed on outputs of shape {tuple(outputs.shape)} "
                f"({first_line(error)}). It gets them as the data is, so pictures from 0 to 1. "
                "Put any resizing and normalisation inside it."
            ) from error
        if isinstance(returned, Mapping) and "logits" in returned:
            returned = returned["logits"]
        found = [part for part in tensors_in(returned) if part.is_floating_point()]
        if not found or any(part.shape[:1] != outputs.shape[:1] for part in found):
            raise AlmaError(f"{self.name} must return floats, with a row for each input.")
        return [part.float().to(outputs.device) for part in found]
