"""What the attacker wants. Give one as `goal=`, or subclass `Goal` for your own."""

from alma.problem.goals.alarms import FalseAlarm, Hide
from alma.problem.goals.damage import Damage
from alma.problem.goals.downstream import Downstream
from alma.problem.goals.goal import Goal
from alma.problem.goals.latent import Latent
from alma.problem.goals.perceptual import Perceptual
from alma.problem.goals.quality import Quality
from alma.problem.goals.rate import Rate
from alma.problem.goals.target import Target
from alma.problem.goals.tokens import Tokens

__all__ = [
    "Damage",
    "Downstream",
    "FalseAlarm",
    "Goal",
    "Hide",
    "Latent",
    "Perceptual",
    "Quality",
    "Rate",
    "Target",
    "Tokens",
]
