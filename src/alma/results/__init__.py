"""What attacks, conditioning and audits return. Reports are built from these alone."""

from alma.results.blame import Blame
from alma.results.comparison import Cell, Comparison, Gain, Ratio
from alma.results.core import AttackResult, Blocker, Conditioning, LayerConditioning, Spectrum
from alma.results.defence import CleanCost, DefenceSummary, Headline, Row
from alma.results.summary import BudgetResult, Check, GoalWords, Origin, Point, Summary

__all__ = [
    "AttackResult",
    "Blame",
    "Blocker",
    "BudgetResult",
    "Cell",
    "Check",
    "CleanCost",
    "Comparison",
    "Conditioning",
    "DefenceSummary",
    "Gain",
    "GoalWords",
    "Headline",
    "LayerConditioning",
    "Origin",
    "Point",
    "Ratio",
    "Row",
    "Spectrum",
    "Summary",
]
