"""Load the model that a goal puts behind the autoencoder."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from alma.errors import AlmaError
from alma.loading.adapters import vision_models
from alma.loading.adapters.classes import library_class
from alma.loading.factories import build_from_factory, names_a_factory
from alma.model.restore import seeded
from alma.model.second_model import SecondModel


def second_model(given: Any, reads_features: bool) -> SecondModel:
    """`given` is a module, a function that builds one, `file.py:factory`, or a name on a hub."""
    name, is_ours = "", False
    if isinstance(given, str | os.PathLike):
        name, is_ours = os.fspath(given), True
        if not names_a_factory(name):
            return vision_models.load(name, reads_features)
        given = build_from_factory(name)
    elif callable(given) and not isinstance(given, nn.Module):
        given, is_ours = _built(given), True
    if not isinstance(given, nn.Module):
        raise AlmaError(
            f"The second model is a {type(given).__name__}. Give a torch.nn.Module, a function "
            "that returns one, file.py:factory, or a Hugging Face name."
        )
    if library_class(given, "transformers", ("PreTrainedModel",)):
        return vision_models.wrap(given, reads_features, is_ours)
    return SecondModel(given, name or type(given).__name__, given, is_ours=is_ours)


def _built(factory: Callable[[], Any]) -> Any:
    try:
        with seeded(0):
            return factory()
    except TypeError as error:
        raise AlmaError(
            "A function as the second model must take no arguments, and return a module. To use "
            "a function of the output, make it the forward of a torch.nn.Module."
        ) from error
