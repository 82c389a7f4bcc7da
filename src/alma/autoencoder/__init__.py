"""The user's model behind one interface: images in [0, 1] go in, a `Trace` comes out."""

from alma.autoencoder.tracer import Trace, Tracer, Wanted, traced
from alma.autoencoder.wrapper import Autoencoder

__all__ = ["Autoencoder", "Trace", "Tracer", "Wanted", "traced"]
