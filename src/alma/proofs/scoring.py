"""A goal's score, as a total over a network's outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from alma.model import Autoencoder
from alma.problem.goals.alarms import Alarm
from alma.problem.goals.goal import Goal
from alma.proofs.network import UNDERFLOW, Network, rounding_of
from alma.proofs.quadratic import as_squares
from alma.proofs.reader import read
from alma.proofs.totals import Absolutes, Largest, Squares, Total


@dataclass(frozen=True)
class Scoring:
    """The score is total(network) / divisor, or the root of that."""

    network: Network
    total: Total
    divisor: int = 1
    is_root: bool = False
    as_read: Network | None = None
    """For an error of the user's own: the network whose one output is that, before any root."""

    def score(self, floor: Tensor, sign: int) -> Tensor:
        """Turn a floor on sign × the exact total into a bound on the score as it is computed."""
        total = sign * (floor - self._margin(floor.abs()))
        if self.as_read is None or self.is_root:
            total = total.clamp(min=0)
        return total.sqrt() if self.is_root else total / self.divisor

    def limit(self, threshold: float, sign: int) -> float:
        """Return a floor that is just high enough for a proof."""
        total = threshold * (abs(threshold) if self.is_root else self.divisor)
        return sign * total + 4 * float(self._margin(torch.tensor(abs(total), dtype=torch.float64)))

    def _margin(self, size: Tensor) -> Tensor:
        """Allow for a total's sum, its differences and its root."""
        width = self.network.width
        return rounding_of(width + 8) * size.nan_to_num(posinf=0) + UNDERFLOW * width


def scoring_for(goal: Goal, model: Autoencoder, network: Network, sample: Tensor) -> Scoring:
    """`network` gives the model's output for inputs like `sample`."""
    if not isinstance(goal, Alarm):
        return Scoring(network, Squares(), is_root=True)
    if callable(error := goal.error):

        def scored(model: Autoencoder, inputs: Tensor) -> Tensor:
            return error(model.reconstructed(inputs).clone(), model.run(inputs)[0].clone())

        own, is_root = read(model, sample, scored)
        whole, total = as_squares(own) or (own.with_curve(Largest.curve), Largest())
        return Scoring(whole, total, is_root=is_root, as_read=own)
    each, width = torch.eye(network.inputs, dtype=torch.float64), network.width
    target = model.reconstructed(each.reshape(-1, *sample.shape[1:])).reshape(len(each), -1)
    same, nothing = torch.eye(width, dtype=torch.float64), target.new_zeros(width)
    residual = network.ending_in(same, nothing, -target)
    if error == "max":
        both = residual.ending_in(torch.cat([same, -same], 1), nothing.repeat(2))
        return Scoring(both.with_curve(Largest.curve), Largest())
    if error == "mae":
        return Scoring(residual.with_curve(Absolutes.curve), Absolutes(), width)
    if error == "l2":
        return Scoring(residual, Squares(), is_root=True)
    return Scoring(residual, Squares(), width)
