"""Defences that leave the base model's weights as they are."""

from alma.defence.defended import Defended, is_defence_folder, restore
from alma.defence.fitting import Split, fit
from alma.defence.plan import Plan

__all__ = ["Defended", "Plan", "Split", "fit", "is_defence_folder", "restore"]
