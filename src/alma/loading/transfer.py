"""The model whose worst changes a search by queries tries first."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

from alma.data import Samples
from alma.errors import AlmaError
from alma.loading.fit_model import fitted
from alma.loading.models import load, wrap
from alma.model import Autoencoder


@dataclass(frozen=True)
class Transfer:
    transfer_from: Annotated[Any, "A similar model with a gradient, for a search by queries."] = (
        None
    )

    def source_for(self, model: Autoencoder, samples: Samples) -> Autoencoder | None:
        """Return that model, fitted to the same inputs."""
        given = self.transfer_from
        if given is None:
            return None
        source = load(given) if isinstance(given, str | os.PathLike) else wrap(given)
        source = source.changed().described(is_detector=model.about.is_detector)
        if model.value_range is None:
            source = source.changed(value_range=None)
        if model.hints.forecast:
            source = source.changed(forecast=True)
        try:
            source = fitted(source, samples, limited=True)
        except AlmaError as error:
            raise AlmaError(f"The model to transfer from does not fit the data. {error}") from error
        if source.is_closed:
            raise AlmaError(
                "The model to transfer from has no gradient either. Give a PyTorch, Keras or ONNX "
                "model, or leave it out."
            )
        if source.hints.returns_score != model.hints.returns_score:
            raise AlmaError(
                "One of the two models returns a score, and the other a reconstruction. Give a "
                "model to transfer from that returns the same."
            )
        return source
