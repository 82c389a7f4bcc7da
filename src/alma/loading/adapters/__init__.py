"""Models from other libraries. A library is imported only to read one of its checkpoints."""

from torch import nn

from alma.loading.adapters import codecs, diffusion, masked
from alma.loading.adapters.classes import library_class
from alma.loading.adapters.pretrained import load_pretrained
from alma.model import Autoencoder

__all__ = ["adapt", "load_pretrained"]


def adapt(module: nn.Module) -> Autoencoder | None:
    """Wrap a model of a library that we know, or return None for any other."""
    if kind := library_class(module, "diffusers", diffusion.CLASSES):
        return diffusion.wrap(module, kind.__name__)
    if library_class(module, "transformers", masked.CLASSES):
        return masked.wrap(module)
    return codecs.adapt(module)
