"""Choose the adapter for a model that is already built."""

from typing import Any

from torch import nn

from alma.deployed.keras import from_keras, is_keras_model
from alma.loading.adapters import audio_codecs, diffusers_vaes, image_codecs, masked, pythae_models
from alma.loading.adapters.classes import autoencoder_class, library_class
from alma.model import Autoencoder


def adapt(module: Any) -> Autoencoder | None:
    """Wrap a model of a library that we know, or return None for any other."""
    if is_keras_model(module):
        return from_keras(module)
    if not isinstance(module, nn.Module):
        return None
    if kind := autoencoder_class(type(module), "diffusers"):
        return diffusers_vaes.wrap(module, kind)
    if library_class(module, "transformers", masked.CLASSES):
        return masked.wrap(module)
    if autoencoder_class(type(module), "transformers") and audio_codecs.rate_of(module.config):
        return audio_codecs.wrap(module)
    if library_class(module, "pythae", ("BaseAE",)):
        return pythae_models.wrap(module)
    return image_codecs.adapt(module)
