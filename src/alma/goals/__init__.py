"""What the attacker wants. Give one as `goal=`, or subclass `Goal` for your own."""

from alma.goals.alarms import FalseAlarm, Hide
from alma.goals.damage import Damage
from alma.goals.goal import Goal
from alma.goals.quality import Quality
from alma.goals.rate import Rate
from alma.goals.target import Target
from alma.goals.tokens import Tokens

__all__ = ["Damage", "FalseAlarm", "Goal", "Hide", "Quality", "Rate", "Target", "Tokens"]
