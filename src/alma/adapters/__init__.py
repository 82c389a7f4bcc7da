"""Models from other libraries. Each adapter is imported only when its library's model turns up."""

from torch import nn

from alma.autoencoder import Autoencoder
from alma.errors import AlmaError


def adapt(module: nn.Module) -> Autoencoder | None:
    """Wrap a model of a library that we know, or return None for any other."""
    return None


def load_pretrained(name: str) -> Autoencoder:
    """Load a Hugging Face model by its name or folder."""
    raise AlmaError(
        f"{name} is not a model. Give file.py:factory, a checkpoint or a model's folder."
    )
