"""What attacks, conditioning and audits return. Reports are built from these alone."""

from alma.results.core import AttackResult, Blocker, Conditioning, LayerConditioning, Spectrum
from alma.results.summary import BudgetResult, Check, Origin, Point, Summary

__all__ = [
    "AttackResult",
    "Blocker",
    "BudgetResult",
    "Check",
    "Conditioning",
    "LayerConditioning",
    "Origin",
    "Point",
    "Spectrum",
    "Summary",
]
