"""alma's own goals, by the names that a command takes and a run stores."""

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

BUILT_IN: dict[str, type[Goal]] = {
    "damage": Damage,
    "hide": Hide,
    "false-alarm": FalseAlarm,
    "quality": Quality,
    "rate": Rate,
    "tokens": Tokens,
    "latent": Latent,
    "perceptual": Perceptual,
    "downstream": Downstream,
    "target": Target,
    "target-latent": Target,
}
