"""Which changes of an input are legal. Subclass `Threat` for a rule of your own."""

from alma.problem.threats.threat import Threat

__all__ = ["Threat"]
