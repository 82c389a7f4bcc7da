"""Audit autoencoders: how badly can a small change of the input damage the output, and why?"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from alma.errors import AlmaError

__version__ = "0.1.0"
__all__ = [
    "Adversary",
    "AlmaError",
    "Autoencoder",
    "attack",
    "audit",
    "conditioning",
    "defend",
    "goals",
    "load",
    "prove",
    "replay",
    "threats",
]

# A name is imported on first use, because torch is slow to import and `alma --help` needs none.
_HOMES = {
    "Adversary": "alma.api.adversary",
    "Autoencoder": "alma.model",
    "attack": "alma.api.measuring",
    "audit": "alma.api.measuring",
    "conditioning": "alma.api.measuring",
    "defend": "alma.api.defending",
    "load": "alma.loading.models",
    "prove": "alma.api.proving",
    "replay": "alma.api.replaying",
}

if TYPE_CHECKING:
    from alma import goals, threats
    from alma.api.adversary import Adversary
    from alma.api.defending import defend
    from alma.api.measuring import attack, audit, conditioning
    from alma.api.proving import prove
    from alma.api.replaying import replay
    from alma.loading.models import load
    from alma.model import Autoencoder
else:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'alma' has no attribute {name!r}")
        if name not in _HOMES:
            return _import_module(f"alma.{name}")
        globals()[name] = getattr(_import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})
