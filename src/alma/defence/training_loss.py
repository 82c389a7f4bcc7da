"""What training lowers: the attacker's gain, plus each clean cost times a weight, its *price*.

A price rises while its cost is above target and falls otherwise, like a Lagrange multiplier.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from alma.defence.costs import Costs, flattened, hinge, past_threshold, squares
from alma.model import Trace
from alma.problem.goals.goal import Clean
from alma.search.workers import Workers

_FIRST_PRICE = 0.2
_LATENT_WEIGHT = 0.5
"""The weight of an extra loss on how far the attack moves the latent, when tuning the encoder of a
model with a codebook. The look-up's surrogate gradient is too rough by itself."""


class TrainingLoss:
    def __init__(self, costs: Costs, picks_codes: bool, workers: Workers) -> None:
        self.costs, self._goal, self._workers = costs, costs.after.goal, workers
        self.imitates = costs.plan.method == "paper" or not costs.wanted.output
        self._steadies_latents = picks_codes and costs.holds_latents
        self.log_prices: list[float] = []
        """For each cost, the log of the price of one unit, in shares of the attacker's gain."""

    def __call__(
        self, pairs: Sequence[tuple[Clean, Clean]], clean: Clean, attacked: Trace
    ) -> Tensor:
        """Return the loss for one batch.

        `pairs` are clean passes without the defence and with it: of the batch, and perhaps of a
        larger crop. `clean` is the batch's with the same smoothing of discrete steps as `attacked`.
        """
        before = pairs[0][0]
        if self.imitates:
            # Both passes should give what the undefended model makes of the clean input.
            wanted = flattened(before.ends)
            return torch.stack(
                [squares(flattened(t.ends), wanted) for t in (attacked, clean)]
            ).mean()
        found = (self.costs.of(self.costs.compared(*pair), smooth=True) for pair in pairs)
        costs = [cost for each in found for cost in each.values()]
        excesses = torch.stack([(cost.value - cost.aim) / cost.unit for cost in costs])
        prices = self._adapted_prices(excesses.detach())
        return self._gain(before, clean, attacked) + excesses @ excesses.new_tensor(prices)

    def _gain(self, before: Clean, clean: Clean, attacked: Trace) -> Tensor:
        goal = self._goal
        if goal.stops_at_threshold:
            exposed = ~goal.met(before.score)
            losses = hinge(past_threshold(goal, goal.score(attacked, clean)))[exposed]
            return _relative(losses.sum(), losses.sum() + 0.01 * len(losses))
        loss = goal.loss(attacked, clean)
        gain = _relative(loss.mean(), (loss - goal.loss(clean, clean)).abs().mean())
        if not self._steadies_latents:
            return gain
        moved = squares(flattened(attacked.latents), flattened(clean.latents)).sqrt().mean()
        return gain + _LATENT_WEIGHT * _relative(moved, moved)

    def _adapted_prices(self, excesses: Tensor) -> list[float]:
        agreed = (self._workers.sum(excesses) / self._workers.count).nan_to_num().clamp(-1, 1)
        known = self.log_prices + [math.log(_FIRST_PRICE)] * len(agreed)
        pairs = zip(known, agreed.tolist(), strict=False)
        self.log_prices = [max(-5.0, min(price + 0.05 * excess, 5.0)) for price, excess in pairs]
        return [math.exp(price) for price in self.log_prices]


def _relative(value: Tensor, size: Tensor) -> Tensor:
    """Scale a value so that its gradient does not depend on the goal's unit."""
    return value / size.detach().clamp(min=1e-12)
