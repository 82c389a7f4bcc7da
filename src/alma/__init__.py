"""Audit autoencoders: how badly can a small change of the input damage the output, and why?"""

from alma import goals, threats
from alma.api.auditing import attack, audit, conditioning
from alma.api.defending import defend
from alma.api.proving import prove
from alma.errors import AlmaError
from alma.loading.models import load
from alma.model import Autoencoder

__all__ = [
    "AlmaError",
    "Autoencoder",
    "attack",
    "audit",
    "conditioning",
    "defend",
    "goals",
    "load",
    "prove",
    "threats",
]
