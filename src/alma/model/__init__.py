"""The user's model behind one interface: images in [0, 1] go in, a `Trace` comes out."""

from alma.model.tracer import Trace, Tracer, Wanted, traced
from alma.model.wrapper import Autoencoder

__all__ = ["Autoencoder", "Trace", "Tracer", "Wanted", "traced"]
