"""A Keras model that the user has built or loaded, on any back end."""

import hashlib
from typing import Any

import numpy as np
from torch import nn

from alma.deployed.declared import wrapped
from alma.deployed.fitted_detectors import is_of
from alma.deployed.keras.module import KerasModel
from alma.errors import AlmaError
from alma.model import Autoencoder
from alma.model.served import Closed

_BY_QUERIES = (
    "Keras is not on its torch back end here, so the model is searched by queries. For a search "
    "with gradients, save it, and give the file to the command line: alma audit FILE DATA"
)


def is_keras_model(model: Any) -> bool:
    return is_of("keras", model, "Model") or is_of("tf_keras", model, "Model")


def from_keras(model: Any, *notes: str) -> Autoencoder:
    if not model.built:
        raise AlmaError(
            "The Keras model is not built, so it has no weights. Call it once, and load them. If "
            "it has no call of its own, give keras.Model(inputs, outputs) of its parts."
        )
    shape = _input_shape(model)
    if isinstance(model, nn.Module):
        note = "It is a Keras model, run on Keras's torch back end."
        return wrapped(KerasModel(model), shape, note, *notes)
    digest = hashlib.sha256()
    for weight in model.get_weights():
        digest.update(np.asarray(weight).tobytes())
    closed = Closed(model.predict_on_batch, digest.digest())
    return wrapped(closed, shape, *notes).described(warnings=(_BY_QUERIES,))


def _input_shape(model: Any) -> tuple[int | None, ...]:
    """Return the shape of one input, or () where the model does not say."""
    inputs = getattr(model, "inputs", None) or ()
    if len(inputs) > 1:
        raise AlmaError(
            f"The Keras model takes {len(inputs)} inputs, and alma changes one. Give a "
            "keras.Model of that one, which fills in the others."
        )
    if inputs:
        return tuple(inputs[0].shape[1:])
    built = model.get_build_config() if hasattr(model, "get_build_config") else None
    return tuple((built or {}).get("input_shape") or ())[1:]
