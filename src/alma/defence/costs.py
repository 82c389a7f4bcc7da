"""What a defence costs on clean inputs. Training penalises each cost, and a check limits it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma.data import Samples
from alma.defence.defence_summary import CleanCost
from alma.defence.plan import Plan
from alma.errors import AlmaError, tolerating
from alma.problem.goals.goal import Clean, Goal
from alma.problem.goals.rate import Rate
from alma.problem.goals.tokens import Tokens
from alma.problem.problem import Problem
from alma.rows import joined, row_sum
from alma.search.batch_size import BatchSize

Figures = dict[str, Tensor]
"""Some numbers for each input."""

_DECIBELS = 10 / math.log(10)
_NEARNESS = 0.5
"""The target for a detector's soft count of clean inputs near the threshold, as a share of that
count without the defence."""
_FEWEST_FOR_A_SPREAD = 4
"""A latent channel with fewer values has no spread to speak of, and only its drift is held."""
_MOST_KEPT_VALUES = 2**22
_SHARPNESS = 12
"""The β of `hinge`'s softplus, which is almost flat or linear at twice or half the threshold."""


@dataclass(frozen=True)
class Cost:
    """One cost, its standard error, and the most that is allowed."""

    value: Tensor
    error: float
    allowed: float
    aim: float
    """What training steers toward. The rest of what is allowed is for unseen inputs."""
    unit: float
    """The scale that the cost is divided by in the loss, so that one range of penalty weights suits
    every cost."""

    @property
    def holds(self) -> bool:
        return float(self.value) + 2 * self.error <= self.allowed


class Costs:
    """Sets clean passes of the defended model against those of the model as it came."""

    def __init__(self, before: Problem, after: Problem, samples: Samples, plan: Plan) -> None:
        self.before, self.after, self.samples, self.plan = before, after, samples, plan
        self.holds_latents = plan.tunes and plan.train == "encoder"
        self._rate = self._fitted(after.goal if isinstance(after.goal, Rate) else Rate())
        self.wanted = replace(after.goal.wanted, output=after.tracer.searched.output)
        self.wanted = replace(self.wanted, latents=self.wanted.latents or self.holds_latents)

    def _fitted(self, goal: Goal) -> Goal | None:
        """Return a goal that serves to measure a cost, if the model has what it reads."""
        if not self.before.tracer.encoder_only:
            with tolerating(AlmaError):
                return goal.fitted(self.before.tracer, self.samples)
        return None

    def compared(self, before: Clean, after: Clean) -> Figures:
        found = {}
        if before.returned is not None:
            found["error"], found["error before"] = (
                squares(side.output, side.tracer.model.reconstructed(side.input))
                for side in (after, before)
            )
        if self._rate:
            found["rate"], found["rate before"] = (
                self._rate.read(s, s)[0] for s in (after, before)
            )
        if self.holds_latents:
            new, old = (flattened(side.latents) for side in (after, before))
            found |= {"drift": squares(new, old), "latent": squares(old, torch.zeros_like(old))}
        # A codec's latents are held by its rate, and nothing but its decoder reads a detector's.
        if self.holds_latents and not (self._rate or self.after.goal.stops_at_threshold):
            found["moments"], found["moments before"] = (_moments(s) for s in (after, before))
            positions = math.prod(after.latents[0].shape[2:])
            found["positions"] = torch.full_like(found["drift"], positions).detach()
        if (goal := self.after.goal).stops_at_threshold:
            found["past"] = past_threshold(goal, goal.score(after, after))
            found["past before"] = past_threshold(goal, before.score)
            found["alarm before"] = goal.met(before.score) == goal.higher_is_worse
        return found

    def of(self, found: Figures, smooth: bool = False) -> dict[str, Cost]:
        """Sum up what `compared` found. Verdicts have a gradient if they are to be `smooth`."""
        plan, costs = self.plan, {}
        if "error" in found:
            # A detector is free to reconstruct its alarms as badly as it likes.
            kept = ~found["alarm before"] if "past" in found else slice(None)
            drop = _psnr_drop(found["error"][kept], found["error before"][kept])
            # The more the loss differs between inputs, the more room unseen ones need.
            most = plan.max_psnr_drop
            aim = min(max(most - drop[1], 0.65 * most), 0.8 * most)
            # Any rise in a detector's normal error brings false alarms.
            costs["psnr_drop"] = Cost(*drop, most, 0 if "past" in found else aim, 1)
        if "rate" in found:
            rises = (found["rate"] - found["rate before"]) / found["rate before"].mean()
            costs["rate_rise"] = Cost(rises.mean(), _error(rises), plan.max_rate_rise, 0, 0.1)
        if "tokens" in found:
            costs["tokens_changed"] = Cost(found["tokens"].mean(), 0, math.inf, math.inf, 1)
        if "drift" in found:
            drift, most = (
                (found["drift"].sum() / found["latent"].sum()).sqrt(),
                plan.max_latent_drift,
            )
            costs["latent_drift"] = Cost(drift, 0, most, 0.9 * most, most)
        if "moments" in found and found["positions"].sum() >= _FEWEST_FOR_A_SPREAD:
            most = plan.max_latent_change
            for name, change in _changes(found["moments"], found["moments before"]).items():
                costs[name] = Cost(*change, most, 0.5 * most, 4 * most)
        if "past" in found:
            costs |= self._nearness(found) if smooth else self._verdicts(found)
        return costs

    def _verdicts(self, found: Figures) -> dict[str, Cost]:
        before, now = found["alarm before"], self.after.goal.sign * found["past"] > 0
        new = (now & ~before).sum() / (~before).sum().clamp(min=1)
        lost = (before.sum() - now.sum()) / before.sum().clamp(min=1)
        most = self.plan.max_changed_alarms
        costs = {"new_alarms": Cost(new, 0, most, 0, 1)}
        return costs | {"lost_alarms": Cost(lost, 0, most, 0, 1)} if before.any() else costs

    def _nearness(self, found: Figures) -> dict[str, Cost]:
        """Return smooth stand-ins for the counts of new and lost alarms.

        They measure how near clean scores lie to the threshold. The counts themselves soon reach 0
        on training inputs, while those margins predict what happens on unseen ones.
        """
        costs = {}
        for name, side in (("new_alarms", 1), ("lost_alarms", -1)):
            rows, toward = found["alarm before"] == (side < 0), side * self.after.goal.sign
            now, before = (hinge(toward * found[k][rows]).sum() for k in ("past", "past before"))
            costs[name] = Cost(now / (before + 1e-3), 0, 1, _NEARNESS, 2)
        return costs

    def on(self, rows: Sequence[int]) -> Callable[[], Figures]:
        """Return a function that compares the models on these inputs, with the latest weights."""
        wanted, device = replace(self.wanted, output=True), self.after.tracer.device
        batches = BatchSize.suited_to(self.after.tracer, self.samples)
        goal = self.after.goal
        tokens = goal if isinstance(goal, Tokens) else self._fitted(Tokens())

        known: dict[tuple[int, ...], Clean] = {}

        def compare(indices: list[int]) -> Figures:
            inputs, sides = self.samples.take(indices).to(device), (self.before, self.after)
            before = known.get(key := tuple(indices)) or self.before.clean(
                inputs, indices, indices, wanted
            )
            if len(rows) * self.samples.values_each <= _MOST_KEPT_VALUES:
                known[key] = before
            found = self.compared(before, self.after.clean(inputs, indices, indices, wanted))
            if tokens is None:
                return found
            old, new = (
                tokens.clean(s.tracer, inputs, indices, indices, tokens.wanted) for s in sides
            )
            return found | {"tokens": tokens.score(new, old)}

        return lambda: joined(batches.over(rows, compare))

    def held_on(self, rows: Sequence[int], shown: Sequence[int]) -> Callable[[], dict[str, Cost]]:
        """Return a function that measures the costs on `rows`, with their standard errors.

        If all hold there, they are also measured on the inputs that the report has `shown`. Any
        that breaks its limit on those is returned instead, so that the report never shows a broken
        limit.
        """
        of_rows, of_shown = self.on(rows), self.on(shown)

        def measure() -> dict[str, Cost]:
            costs = self.of(of_rows())
            if all(cost.holds for cost in costs.values()):
                exact = {name: replace(c, error=0) for name, c in self.of(of_shown()).items()}
                costs |= {name: cost for name, cost in exact.items() if not cost.holds}
            return costs

        return measure


def weakened(measure: Callable[[], dict[str, Cost]], scale: Callable[[float], None]) -> CleanCost:
    """Find the greatest strength, from 0 to 1, at which every cost holds."""

    def costs_at(strength: float) -> dict[str, Cost]:
        scale(strength)
        return measure()

    def broken(strength: float) -> str | None:
        return next((name for name, cost in costs_at(strength).items() if not cost.holds), None)

    low = high = 1.0
    if limit := broken(1.0):
        # From the top down, since weights half way between two good models may be worse than both.
        for low in (0.9, 0.8, 0.65, 0.5, 0.25, 0.0):
            if not (low and broken(low)):
                break
            high = low
        for _ in range(4):
            middle = (low + high) / 2
            low, high = (low, middle) if broken(middle) else (middle, high)
    return CleanCost(low, limit, **{name: float(c.value) for name, c in costs_at(low).items()})


def past_threshold(goal: Goal, score: Tensor) -> Tensor:
    """Return how far scores lie on the attacker's side, from −1 to 1, whatever their scale."""
    assert goal.threshold is not None
    return goal.sign * (score - goal.threshold) / (score.abs() + abs(goal.threshold) + 1e-30)


def hinge(past: Tensor) -> Tensor:
    return torch.nn.functional.softplus(past, _SHARPNESS)


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], dim=1)


def squares(first: Tensor, second: Tensor) -> Tensor:
    return row_sum((first.float() - second.float()).square()) + 1e-12


def _moments(clean: Clean) -> Tensor:
    """Return inputs × 2 × channels: the mean of each latent channel, and that of its square."""
    channels = [z.float().reshape(*z.shape[:2], -1) for z in map(torch.atleast_2d, clean.latents)]
    return torch.cat([torch.stack([z.mean(2), z.square().mean(2)], 1) for z in channels], 2)


def _changes(moments: Tensor, before: Tensor) -> dict[str, tuple[Tensor, float]]:
    """Return how far the channels' means moved, and their spread changed, over that spread.

    Each comes with its standard error, from leaving out one input at a time.
    """
    count = len(moments)

    def pooled(each: Tensor) -> tuple[Tensor, Tensor]:
        without_one = (each.sum(0) - each) / max(count - 1, 1)
        mean, square = torch.cat([each.mean(0, keepdim=True), without_one]).unbind(1)
        return mean, (square - mean.square()).sum(1).clamp(min=1e-12).sqrt()

    (mean, spread), (old_mean, old) = pooled(moments), pooled(before)
    shift = ((mean - old_mean).square().sum(1) + 1e-24).sqrt()
    found = {"latent_shift": shift / old, "latent_spread": (spread / old - 1).abs()}
    return {name: (each[0], _error(each[1:]) * (count - 1)) for name, each in found.items()}


def _psnr_drop(after: Tensor, before: Tensor) -> tuple[Tensor, float]:
    if not len(after):
        return after.sum(), 0.0
    drops = _DECIBELS * (after / before).log()
    # PSNR is averaged per image by some, and taken of the mean error by others.
    drop = torch.maximum(drops.mean(), _DECIBELS * (after.sum() / before.sum()).log())
    return drop, _error(drops)


def _error(values: Tensor) -> float:
    return float(values.detach().std(correction=0)) / len(values) ** 0.5
