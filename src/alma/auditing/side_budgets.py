"""How much an audit spends beside its search: on rival searches, on blame and on κ."""

import math
from dataclasses import dataclass

from alma.blame.attribution import MOST_INPUTS
from alma.search import rivals
from alma.search.attack import SCORING, Attack

_CHECKS, _BLAME, _KAPPA = 0.08, 0.12, 0.1
"""What the checks, blame and κ may each cost, as shares of the search's work."""
_FREE = 2**24
"""The number of activations that a CPU computes in about a second. Without a `time`, the checks,
blame and κ may each cost that much, even if it is over their share."""
_BLAMING, _JACOBIANS = 15, 256
"""About the steps for following one input through the layers, and for κ of both halves."""
_WEIGHTS_FOR_A_STEP = 4
"""The cost of an SVD for each weight, in activations computed by a step."""
_BLAMED_VALUES = 2**17
_MOST_WITHOUT_MODEL = 64
WORST_CASES = 4


@dataclass(frozen=True)
class SideBudgets:
    """Decides how much of the checks, blame and κ one attack's budget pays for."""

    attack: Attack

    def checked(self, with_ladder: bool) -> int:
        """Return how many inputs the rivals run on. A count of successes needs more than a mean."""
        each, cost = self.attack.samples.values_each, self._checking(with_ladder)
        rows = 2**12 // each if self.attack.problem.goal.threshold is not None else 0
        most = min(max(2**18 // each, 2), max(16, rows), len(self.attack.scored))
        return min(max(int(self._allowed(_CHECKS) / cost), 1), most) if cost else 0

    @property
    def blamed(self) -> int:
        """Return how many inputs blame follows through the layers. It needs at least two."""
        fitting = _BLAMED_VALUES // self.attack.samples.values_each
        affordable = int(self._allowed(_BLAME) / _BLAMING)
        return max(2, min(MOST_INPUTS, fitting, affordable, max(4, len(self.attack.scored) // 8)))

    @property
    def blamed_side(self) -> int | None:
        """Return the side of the crops that are followed, if whole pictures cost too much."""
        crop, samples = self.attack.problem.tracer.crop, self.attack.samples
        share = self._allowed(_BLAME) / (self.blamed * _BLAMING)
        if crop is None or share >= 1:
            return None
        side = min(math.sqrt(share * math.prod(samples.shape[1:])), *samples.shape[1:])
        return max(int(side / crop), 1) * crop

    @property
    def without_model(self) -> int:
        """Return on how many inputs a second model is attacked by itself."""
        problem, is_shared = self.attack.problem, self.attack.settings.universal
        if is_shared or problem.threat.allows_nothing or not problem.goal.is_set_against_no_model:
            return 0
        return min(len(self.attack.scored), _MOST_WITHOUT_MODEL)

    @property
    def pays_for_weights(self) -> bool:
        """Whether the singular values of each layer's weights are affordable."""
        return _WEIGHTS_FOR_A_STEP * self._weights <= self._allowed(_KAPPA) * self._values

    @property
    def pays_for_jacobians(self) -> bool:
        return self.pays_for_weights and self._allowed(_KAPPA) >= _JACOBIANS

    def cost(self) -> float:
        """Return about the steps that one eps takes, after its search."""
        side, blaming = self.blamed_side, float(self.blamed * _BLAMING)
        if side:
            blaming *= side**2 / math.prod(self.attack.samples.shape[1:])
        alone = self.attack.work(self.without_model) if self.without_model else 0
        return self.checked(True) * self._checking(True) + blaming + alone

    def cost_of_summary(self) -> float:
        return (
            SCORING * min(WORST_CASES, len(self.attack.scored))
            + _JACOBIANS * self.pays_for_jacobians
        )

    def _checking(self, with_ladder: bool) -> float:
        if self.attack.by_queries:  # rivals would spend more of them than were allowed
            return 0
        return rivals.cost_for_each(self.attack.settings, with_ladder)

    def _allowed(self, share: float) -> float:
        free = 0 if self.attack.settings.time else _FREE / self._values
        return max(share * self.attack.work(), free)

    @property
    def _weights(self) -> int:
        return sum(weight.numel() for weight in self.attack.problem.tracer.model.parameters())

    @property
    def _values(self) -> int:
        return max(self.attack.problem.tracer.layout.values, self.attack.samples.values_each)
