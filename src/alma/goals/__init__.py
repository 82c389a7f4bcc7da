"""What the attacker wants. Give one as `goal=`, or subclass `Goal` for your own."""

from alma.goals.alarms import FalseAlarm, Hide
from alma.goals.damage import Damage
from alma.goals.goal import Goal

__all__ = ["Damage", "FalseAlarm", "Goal", "Hide"]
