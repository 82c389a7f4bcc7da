"""Defences that leave the base model's weights as they are."""

from alma.defense.defended import Defended, is_defence_folder, restore
from alma.defense.fitting import Split, fit
from alma.defense.plan import Plan

__all__ = ["Defended", "Plan", "Split", "fit", "is_defence_folder", "restore"]
