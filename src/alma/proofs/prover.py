"""From a Problem to bounds on its score: what can be proved, and with which margins."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alma.model.served import Served
from alma.problem.goals.alarms import FalseAlarm, Hide
from alma.problem.goals.damage import Damage
from alma.problem.problem import Problem
from alma.problem.threats.threat import Threat
from alma.proofs.boxes import Boxes
from alma.proofs.network import ROUNDING, UNDERFLOW, rounding_of
from alma.proofs.proof_options import Proving
from alma.proofs.reader import read
from alma.proofs.refusals import WITHOUT, refusal, refusing
from alma.proofs.splitting import BoundQuestion, Splitting
from alma.proofs.zonotopes import enclose
from alma.rows import generator_for, marked

_SPLITS = 200
_SMALL = 2**15
"""The largest `Network.size` that gets all of `_SPLITS` by default. A larger network gets fewer, so
that it takes about the same time."""


class Prover:
    """Bounds the score of one model and goal, at any eps, or refuses them when it is made."""

    def __init__(self, problem: Problem, sample: Tensor, batch: int, options: Proving) -> None:
        _require_provable(problem)
        self.goal, self.options = problem.goal, options
        with refusing("the model's graph cannot be read"):
            self.network = read(problem.tracer.model, sample[:1])
        default = min(_SPLITS, _SPLITS * _SMALL // self.network.size)
        self.splits = default if options.splits is None else options.splits
        noise = torch.randn((64, *sample.shape[1:]), generator=generator_for("proof")).to(sample)
        # From slight to large, and past any threat's range, so that most paths carry a signal.
        sizes = torch.logspace(-2, 1, len(noise)).to(sample).reshape(-1, *[1] * (sample.ndim - 1))
        nearby = sample[torch.arange(len(noise)) % len(sample)] + noise * sizes
        for points in (sample[:1], nearby[-1:], nearby, nearby[torch.arange(batch) % len(nearby)]):
            self.confirm(points, problem.tracer.reconstruct(points, ()))

    @torch.no_grad()
    def confirm(self, inputs: Tensor, outputs: Tensor) -> None:
        """Refuse unless the network gives the real model's `outputs`, to within its margin."""
        inputs, outputs = _flat(inputs), _flat(outputs)
        values, last = self.network.values(inputs), self.network.layers[-1]
        gaps = (outputs - last.linear(values)).abs()
        # Try the last layer's own rounding bound first. It is cheap, and often explains the gap.
        unsure = ~(gaps <= last.error([value.abs() for value in values])).all(1)
        for row in marked(unsure).tolist():
            doubt = self._doubt(inputs[row : row + 1])
            if doubt.isfinite().all() and not (gaps[row] <= doubt).all():
                raise refusal(
                    f"the model's output differs from its graph's by {gaps[row].max():.2g}, which "
                    "is more than float32 rounding explains",
                    "Remove whatever depends on earlier calls, or on the batch's size.",
                )

    @torch.no_grad()
    def bracket(
        self, threat: Threat, inputs: Tensor, indices: Sequence[int], attacked: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each input's bound on the score, and the worst change seen in its box."""
        clean, goal = _flat(inputs), self.goal
        boxes, margin = _boxes(threat, inputs, indices)
        network, aim, doubt = self.network, torch.zeros_like(clean), torch.zeros_like(clean)
        if isinstance(goal, Damage):
            aim, doubt = network(clean), torch.cat([self._doubt(row) for row in clean.split(1)])
        else:
            network = network.minus_input()
        question = BoundQuestion(network, -goal.sign, self._limit(), clean, margin, aim, doubt)
        splitting = Splitting(question, _flat(attacked) - clean, self.options.tighten)
        splitting.run(boxes, self.splits)
        bound, change = self._score(splitting.floor), splitting.change.reshape(inputs.shape)
        return bound.to(inputs.device), change.to(inputs.device)

    def proves(self, bound: Tensor) -> Tensor:
        """Tell which bounds clear the threshold, also once that is rounded to float32."""
        threshold = self.goal.threshold
        assert threshold is not None
        return self.goal.sign * (threshold - bound) > 2 * ROUNDING * abs(threshold)

    def _doubt(self, point: Tensor) -> Tensor:
        """Return how far the model's rounding can move its output at one point."""
        found = enclose(self.network, point, point, self.network(point), torch.zeros_like(point))
        last = found.spans[-1]
        return torch.maximum(-last.low, last.high).where(found.finite[:, None], torch.inf)

    @property
    def _rounding(self) -> float:
        """The relative error of a score's sum of squares, with its differences and its root."""
        return rounding_of(self.network.width + 8)

    def _score(self, floor: Tensor) -> Tensor:
        """Turn a floor on ±(the exact sum of squares) into a bound on the score as computed."""
        sign, width = self.goal.sign, self.network.width
        squares = (-sign * floor * (1 + sign * self._rounding) + sign * UNDERFLOW * width).clamp(
            min=0
        )
        return squares.sqrt() if isinstance(self.goal, Damage) else squares / width

    def _limit(self) -> float:
        """Return a floor that is just high enough for a proof."""
        sign, width, threshold = self.goal.sign, self.network.width, self.goal.threshold
        assert threshold is not None
        squares = threshold * (abs(threshold) if isinstance(self.goal, Damage) else width)
        return -sign * squares + 4 * (self._rounding * abs(squares) + UNDERFLOW * width)


def _require_provable(problem: Problem) -> None:
    goal, threat, tracer = problem.goal, problem.threat, problem.tracer
    model = tracer.model
    if model.is_closed:
        raise refusal("the model can only be asked, and has no graph", "Give its float export.")
    if isinstance(model.module, Served) and not model.module.is_exact:
        raise refusal("the model rounds to integers", "Give its float export.")
    if model.hints.returns_score or (
        model.about.threshold is not None and not isinstance(goal, Damage)
    ):
        raise refusal(
            "the score is the model's own",
            "Give the autoencoder alone, with its threshold as a mean squared error.",
        )
    if type(goal) not in (Hide, FalseAlarm, Damage):
        raise refusal(
            f"the goal is {type(goal).__name__}",
            "Use Hide, FalseAlarm, or Damage with a threshold.",
        )
    if goal.threshold is None:
        raise refusal("the goal has no threshold", "Give one: Damage(threshold=2), or --threshold.")
    if getattr(goal, "error", None) is not None:
        raise refusal("the goal has another error", "Use the mean squared error.")
    if type(threat) is not Threat:
        raise refusal(
            f"the threat is {type(threat).__name__}",
            "Leave it out: a proof for the plain threat covers any that allows less.",
        )
    if threat.norm != "linf":
        raise refusal(
            f"the norm is {threat.norm}", "Use linf: a proof for it covers L2 at the same eps."
        )
    if threat.max_changed is not None:
        raise refusal(
            "the threat has max_changed",
            "Leave it out, which covers any count, or freeze the other columns with tolerance.",
        )
    if threat.category is not None:
        raise refusal("the threat may swap categories", "Leave those out, with a tolerance of 0.")
    if threat.through is not None:
        raise refusal("the input goes `through` another step first", "Leave that out.")
    if tracer.model.hints.row is not None:
        raise refusal("the model returns one row of each window", WITHOUT)
    if tracer.random:
        raise refusal(
            f"the model draws random numbers ({tracer.draws[0]})",
            "Let it decode its mean in evaluation mode.",
        )


def _boxes(threat: Threat, inputs: Tensor, indices: Sequence[int]) -> tuple[Boxes, Tensor]:
    """Return a box around each input's legal changes, and how far rounding may leave it."""
    region = threat.around(inputs.double(), indices)
    given = (*region.box, torch.zeros(()) if region.increment is None else region.increment)
    low, high, increment = (_flat(part.expand_as(inputs)) for part in given)
    whole = [
        (side / increment).round().mul(increment).where(increment > 0, side) for side in (low, high)
    ]
    margin = 4 * ROUNDING * (_flat(inputs).abs() + high - low) * (high > low)
    margin += torch.maximum((whole[0] - low).abs(), (whole[1] - high).abs())
    rows, unknown = torch.arange(len(low)), torch.full_like(low[:, 0], -torch.inf)
    return Boxes(rows, whole[0], whole[1], increment, unknown, torch.zeros_like(rows)), margin


def _flat(batch: Tensor) -> Tensor:
    return batch.detach().cpu().double().reshape(len(batch), -1)
