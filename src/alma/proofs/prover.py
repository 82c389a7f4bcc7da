"""From a Problem to bounds on its score: what can be proved, and with which margins."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alma.model import Autoencoder
from alma.model.served import Served
from alma.problem.goals.alarms import FalseAlarm, Hide
from alma.problem.goals.damage import Damage
from alma.problem.problem import Problem
from alma.problem.threats.threat import Threat
from alma.proofs.agreement import require_agreement, rounding_at
from alma.proofs.bounds import Value
from alma.proofs.network import ROUNDING
from alma.proofs.proof_options import Proving
from alma.proofs.reader import read
from alma.proofs.refusals import refusal, refusing
from alma.proofs.scoring import scoring_for
from alma.proofs.splitting import BoundQuestion, Splitting
from alma.proofs.threat_boxes import covering, flat
from alma.rows import generator_for

_SPLITS = 200
_SMALL = 2**15
"""The largest `Network.size` that gets all of `_SPLITS` by default. A larger network gets fewer, so
that it takes about the same time."""


class Bracket(NamedTuple):
    """Each input's true worst score lies between the first two."""

    bound: Tensor
    reached: Tensor
    """About the score of `change`, the worst legal change that was seen."""
    change: Tensor


class Prover:
    """Bounds the score of one model and goal, at any eps, or refuses them when it is made."""

    def __init__(self, problem: Problem, sample: Tensor, batch: int, options: Proving) -> None:
        _require_provable(problem)
        self.goal, self.options, self._model = problem.goal, options, problem.tracer.model
        with refusing("the model's graph cannot be read"):
            self.network = read(self._model, sample[:1]).network
            self.scoring = scoring_for(self.goal, self._model, self.network, sample[:1])
        default = min(_SPLITS, _SPLITS * _SMALL // self.scoring.network.size)
        self.splits = default if options.splits is None else options.splits
        noise = torch.randn((64, *sample.shape[1:]), generator=generator_for("proof")).to(sample)
        # From slight to large, and past any threat's range, so that most paths carry a signal.
        sizes = torch.logspace(-2, 1, len(noise)).to(sample).reshape(-1, *[1] * (sample.ndim - 1))
        nearby = sample[torch.arange(len(noise)) % len(sample)] + noise * sizes
        for points in (sample[:1], nearby[-1:], nearby, nearby[torch.arange(batch) % len(nearby)]):
            self.confirm(points, problem.tracer.reconstruct(points, ()))

    @property
    def digest(self) -> str:
        return (self.scoring.as_read or self.network).digest()

    @torch.no_grad()
    def confirm(self, inputs: Tensor, outputs: Tensor) -> None:
        """Refuse unless the network gives the real model's `outputs`, to within its margin."""
        require_agreement(self.network, flat(inputs), flat(outputs))
        error = getattr(self.goal, "error", None)
        if self.scoring.as_read and callable(error):
            scores = flat(error(self._model.reconstructed(inputs).clone(), outputs.clone()))
            scores = scores.square() if self.scoring.is_root else scores
            require_agreement(self.scoring.as_read, flat(inputs), scores, 8 * ROUNDING)

    @torch.no_grad()
    def bracket(
        self,
        threat: Threat,
        inputs: Tensor,
        indices: Sequence[int],
        attacked: Tensor,
        splits: int | None = None,
        tighten: bool = False,
    ) -> Bracket:
        clean, scoring, sign = flat(inputs), self.scoring, -self.goal.sign
        boxes, margin, ball, legal = covering(threat, inputs, indices)
        aim = doubt = clean.new_zeros(len(clean), scoring.network.width)
        if isinstance(self.goal, Damage):
            aim = self.network(clean)
            doubt = torch.cat([rounding_at(self.network, row) for row in clean.split(1)])
        assert self.goal.threshold is not None
        value = Value(scoring.network, scoring.total, sign)
        limit = scoring.limit(self.goal.threshold, sign)
        question = BoundQuestion(value, limit, clean, margin, aim, doubt, ball, legal)
        splitting = Splitting(question, flat(attacked) - clean, tighten or self.options.tighten)
        splitting.run(boxes, self.splits if splits is None else splits)
        bound, reached = (scoring.score(side, sign) for side in (splitting.floor, splitting.lowest))
        parts = bound, reached, splitting.change.reshape(inputs.shape)
        return Bracket(*(part.to(inputs.device) for part in parts))

    @property
    def no_bound(self) -> float:
        """The bound that holds with no work."""
        if self.goal.higher_is_worse:
            return torch.inf
        return -torch.inf if self.scoring.as_read else 0.0

    def proves(self, bound: Tensor) -> Tensor:
        """Tell which bounds clear the threshold, also once that is rounded to float32."""
        threshold = self.goal.threshold
        assert threshold is not None
        return self.goal.sign * (threshold - bound) > 2 * ROUNDING * abs(threshold)


def require_a_graph(model: Autoencoder) -> None:
    if model.is_closed:
        raise refusal("the model can only be asked, and has no graph", "Give its float export.")
    if isinstance(model.module, Served) and not model.module.is_exact:
        raise refusal(
            "the model is quantised, or rounds unlike its graph in float32",
            "Give its float export. A proof of that says nothing of this build.",
        )


def _require_provable(problem: Problem) -> None:
    goal, threat, tracer = problem.goal, problem.threat, problem.tracer
    require_a_graph(model := tracer.model)
    if model.hints.returns_score or (
        model.about.threshold is not None and not isinstance(goal, Damage)
    ):
        raise refusal(
            "the score is the model's own",
            "Give the autoencoder alone, with its threshold and its --error.",
        )
    if type(goal) not in (Hide, FalseAlarm, Damage):
        raise refusal(
            f"the goal is {type(goal).__name__}",
            "Use Hide, FalseAlarm, or Damage with a threshold.",
        )
    if goal.threshold is None:
        raise refusal("the goal has no threshold", "Give one: Damage(threshold=2), or --threshold.")
    if type(threat) is not Threat:
        raise refusal(
            f"the threat is {type(threat).__name__}",
            "Leave it out: a proof for the plain threat covers any that allows less.",
        )
    if threat.max_changed is not None:
        raise refusal(
            "the threat has max_changed",
            "Leave it out, which covers any count, or freeze the other columns with tolerance.",
        )
    if threat.through is not None:
        raise refusal("the input goes `through` another step first", "Leave that out.")
    if tracer.random:
        raise refusal(
            f"the model draws random numbers ({tracer.draws[0]})",
            "Let it decode its mean in evaluation mode.",
        )
