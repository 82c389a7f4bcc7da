"""What an attack and a conditioning profile return."""

from dataclasses import dataclass

from torch import Tensor

from alma.gradients.blocker import Blocker
from alma.text import number


@dataclass(frozen=True, repr=False)
class AttackResult:
    """Every tensor has one row per image, except a universal perturbation, which has one row.

    For pictures at their own size, and for incidents that differ in length, `adversarial` and
    `perturbation` are lists.
    """

    adversarial: Tensor
    """For a model that brings its scaler: in the data's own units, as float64."""
    perturbation: Tensor
    damage: Tensor
    """‖Y(x_adv) − Y(x)‖₂, measured in full precision on the untouched model."""
    noise_damage: Tensor
    """The same for random noise at the same budget."""
    held_out: Tensor
    """False for the images that a universal perturbation was fitted to."""
    methods: tuple[str, ...]
    """The method that won each image."""
    blockers: tuple[Blocker, ...]
    score: Tensor
    """In the goal's unit, like `clean_score` (with no attack) and `noise_score`."""
    clean_score: Tensor
    noise_score: Tensor
    indices: Tensor
    """Each row's place in the data. Only with `time` may some inputs be left out."""
    succeeded: Tensor | None
    """Whether the attack took the score across the goal's threshold, if it has one."""
    already: Tensor | None = None
    """Whether the clean score was on the attacker's side. Such an input is never a win."""
    radius: Tensor | None = None
    """With `smallest`, the least eps at which the input was seen to succeed, or infinity."""
    win_rate: Tensor | None = None
    """For a model that samples: the share of fresh draws that end past the threshold."""
    names: tuple[str, ...] = ()
    """Each row's file, or its rows in a table."""
    data_notes: tuple[str, ...] = ()
    """What was done to the data on the way in."""
    delay: Tensor | None = None
    """For an incident: by how many rows its first alarm comes later. Infinity if it is hidden."""
    queries: int | None = None
    """For a search by queries: how many it spent, on all the inputs."""
    answers: tuple[str, ...] = ()
    """For the goal downstream: each input's class under attack, and in `clean_answers` without."""
    clean_answers: tuple[str, ...] = ()

    def __repr__(self) -> str:
        said = [f"{len(self.score):,} inputs"]
        if self.succeeded is not None and self.already is not None:
            said.append(
                f"{int(self.succeeded.sum()):,} of {int((~self.already).sum()):,} succeeded"
            )
        before, after = (number(float(s.mean())) for s in (self.clean_score, self.score))
        said += [f"mean score {before} → {after}", f"mean damage {number(self.mean_damage)}"]
        return f"<AttackResult: {', '.join(said)}>"

    @property
    def mean_damage(self) -> float:
        """The mean damage, leaving out the images that a universal perturbation was fitted to."""
        return float(self.damage[self.held_out].mean())
