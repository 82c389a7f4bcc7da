"""Choose the adapter for a model that is already built."""

from torch import nn

from alma.loading.adapters import codecs, diffusion, masked, sounds
from alma.loading.adapters.classes import autoencoder_class, library_class
from alma.model import Autoencoder


def adapt(module: nn.Module) -> Autoencoder | None:
    """Wrap a model of a library that we know, or return None for any other."""
    if kind := autoencoder_class(type(module), "diffusers"):
        return diffusion.wrap(module, kind)
    if library_class(module, "transformers", masked.CLASSES):
        return masked.wrap(module)
    if autoencoder_class(type(module), "transformers") and sounds.rate_of(module.config):
        return sounds.wrap(module)
    return codecs.adapt(module)
