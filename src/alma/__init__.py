"""Audit autoencoders: how badly can a small change of the input damage the output, and why?"""

from alma.api import attack, audit, conditioning, defend
from alma.autoencoder import Autoencoder
from alma.errors import AlmaError
from alma.loading import load

__all__ = ["AlmaError", "Autoencoder", "attack", "audit", "conditioning", "defend", "load"]
