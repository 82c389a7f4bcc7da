"""An attack that is short enough for every step of training, and the passes to learn from."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from alma.data import Samples
from alma.defence.costs import flattened, squares
from alma.defence.short_steps import PowerSteps, ShrinkingSteps
from alma.gradients import Relaxation
from alma.gradients.rules import rule_for
from alma.model import Trace, Tracer, Wanted
from alma.problem.goals.goal import Clean
from alma.problem.problem import Problem
from alma.rows import derive_seed, generator_for
from alma.search.climb import softness, stepped
from alma.search.search import Search
from alma.search.settings import Settings

_WIDTHS = (2.5, 0.7)
"""The surrogates' width at the start and at the end of training. Wide ones let a latent move from
one code to another. Narrow ones teach it to keep clear of the boundaries between them."""
_TO_PICK_COLUMNS = 1.5
"""A factor on the steps where the threat has `max_changed`. It comes on top of the extra steps that
the search itself takes to pick columns."""


def _narrowing(done: float) -> float:
    """Return the surrogates' width during an attack, which is too short to end on narrow ones."""
    return 3.5 ** (1 - done)


class Attacker:
    """A short attack on a model in training, which always uses the current `weights`.

    The model must be inside `traced` or `borrowed`. `count` is the number of inputs that will be
    attacked, which sets how much diagnosing the model may cost.
    """

    def __init__(
        self, problem: Problem, samples: Samples, weights: Sequence[nn.Parameter],
        steps: int | None, count: int, seed: int,
    ) -> None:  # fmt: skip
        self.problem, self.weights = problem, weights
        # Damage is near its worst after three steps of a power iteration. Other goals need more.
        self.steps = steps or (3 if problem.goal.rewards_distortion else 6)
        budget = round(self.steps * (_TO_PICK_COLUMNS if problem.threat.max_changed else 1))
        self.search = Search(problem, Settings(steps=budget, seed=seed), samples, count)
        # A few steps cannot try out several losses, and a repaired one is the safer choice.
        self._method = max(self.search.methods, key=lambda method: bool(method.loss.repairs))
        self._repairs = self._method.loss.repairs

    @property
    def picks_codes(self) -> bool:
        return any(rule_for(each.operation).picks for each in self.search.diagnosis.blockers)

    def attack(self, clean: Tensor, rows: Sequence[int], seed: int) -> Tensor:
        """Return a change for each input. Only rounding may have it break a limit."""
        method, batch = self._method, replace(self.search.batch(clean, rows), seed=seed)
        if self.problem.threat.max_changed or self.problem.threat.category:
            return self.search.run(batch).delta

        def gradient(taken: int, delta: Tensor) -> Tensor:
            done = taken / self.steps
            relaxation = Relaxation.even(clean, _narrowing(done), softness(done) * method.relaxed)
            return batch.slope(delta, method.loss, relaxation, taken, coarse=True)[1]

        region = batch.region
        delta = region.at_full_budget(torch.randn(clean.shape, generator=generator_for(seed)))
        optimizer = PowerSteps() if self.problem.goal.rewards_distortion else ShrinkingSteps()
        for taken in range(self.steps):
            delta = stepped(region, optimizer, delta, taken / self.steps, partial(gradient, taken))
        return region.legal(delta) if region.is_discrete else delta

    def relaxation(self, done: float) -> tuple[float, float]:
        """Return the surrogates' width for learning, and the softness at which to take the gain."""
        if self.picks_codes and self._repairs and not self.problem.goal.stops_at_threshold:
            # A hard codebook look-up with a softmax's gradient gives misleading weight updates, so
            # the forward pass uses the softmax too.
            return _narrowing(0.5), 1.0
        if self.search.diagnosis.has("saturated"):
            # Keep the surrogate narrow. Under a wide one, scaling down a saturating function's
            # input would lower the smoothed loss, but not the real one.
            return 1.0, 0.0
        return _WIDTHS[0] ** (1 - done) * _WIDTHS[1] ** done, 0.0

    def clean_pass(
        self, inputs: Tensor, rows: Sequence[int], seed: int, wanted: Wanted, width: float,
        softness: float = 0.0,
    ) -> Clean:  # fmt: skip
        """Return a pass with repaired gradients. With no `softness`, its values are exact."""
        tracer, goal = self.problem.tracer.on(rows), self.problem.goal
        seeds = seeds_for(seed, len(inputs))

        def as_clean(trace: Trace) -> Clean:
            return Clean(**vars(trace), tracer=tracer, goal=goal, indices=rows, seeds=seeds)

        wanted = replace(wanted, read=lambda trace: goal.read(trace, as_clean(trace)))
        return as_clean(self._trace(tracer, inputs, wanted, seeds, width, softness))

    def attacked_pass(
        self, inputs: Tensor, clean: Clean, wanted: Wanted, width: float, softness: float = 0.0
    ) -> Trace:
        wanted = self.problem.reading(wanted, clean)
        return self._trace(clean.tracer, inputs, wanted, clean.seeds, width, softness)

    def _trace(
        self, tracer: Tracer, inputs: Tensor, wanted: Wanted, seeds: Sequence[int], width: float,
        softness: float,
    ) -> Trace:  # fmt: skip
        inputs = self.search.execution.arrange(inputs)
        if self._repairs is None:
            return tracer.trace(inputs, wanted, seeds)
        relaxation = Relaxation.even(inputs, width, softness)
        return self._repairs.trace(
            tracer, inputs.detach().requires_grad_(), wanted, seeds, relaxation
        )

    def loss(self, attacked: Trace, clean: Clean) -> Tensor:
        """Return the goal's loss, or the latent's movement if the decoder has no gradient."""
        goal = self.problem.goal
        if goal.wanted.output and self.problem.tracer.encoder_only:
            return squares(flattened(attacked.ends), flattened(clean.ends)).sqrt()
        return goal.loss(attacked, clean)

    @contextmanager
    def learning(self) -> Iterator[None]:
        """An attack wants every weight frozen. Only here do `weights` take a gradient."""
        with ExitStack() as undo:
            for weight in self.weights:
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(True)
            yield

    def gradients(self, loss: Tensor) -> list[Tensor | None]:
        """Return each weight's gradient, without touching its `grad` or the hooks on that."""
        if not (loss.requires_grad and self.weights):
            return [None] * len(self.weights)
        return list(torch.autograd.grad(loss, self.weights, allow_unused=True))


def seeds_for(seed: int, count: int) -> list[int]:
    return [derive_seed(seed, row) for row in range(count)]
