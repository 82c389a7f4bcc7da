"""Choose the steps, and if need be a sample of the inputs, that fit into a given time."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from alma.model.ledger import OutOfTime
from alma.search.attack import Attack
from alma.search.best import Best
from alma.search.climb import Climb
from alma.search.queries.query_search import QuerySearch
from alma.search.search import Search
from alma.search.time_plan import TimePlan
from alma.search.universal import MINIBATCH

FEWEST_STEPS = 30
"""The fewest steps per input that a plan aims for. If time is shorter, it attacks a sample of the
inputs, which says more than a weaker attack on all."""
_MOST_STEPS = 100_000
_USED = 0.92
"""The share of the time that is planned. The rest is for a machine whose speed varies."""
_TIMING, _TIMING_QUERIES = 0.01, 0.05
"""The shares of the time for measuring a step, and for measuring a round of queries."""


def seconds_per_step(attack: Attack, seconds: float) -> float:
    """Time some real steps on one batch. The first is left out, since it sets much up."""
    if attack.by_queries:
        return attack.batches.retrying(lambda: _seconds_by_queries(attack, seconds))
    settings = replace(attack.settings, steps=FEWEST_STEPS)

    def measure() -> float:
        search = Search(attack.problem, settings, attack.samples.for_model, 1)
        rows = (attack.fitted[:MINIBATCH] or attack.scored)[: attack.batches.size]
        batch, loss = search.batch(attack.inputs(rows), rows), search.methods[0].loss
        batch.stops = False
        start = Best.unjudged(batch.region.at_full_budget(batch.noise("timing")))
        widths = start.delta.new_ones(len(rows))
        climb = Climb(batch, loss, loss.optimizer(1), start, _MOST_STEPS, widths, "timing")
        with search.execution.applied_to(attack.problem.tracer.model.module):
            climb.step().sum().item()  # which waits for the device
            begun, spent = time.monotonic(), attack.ledger.spent
            while attack.ledger.spent == spent or time.monotonic() - begun < min(
                _TIMING * seconds, 2
            ):
                climb.step().sum().item()
        return (time.monotonic() - begun) / (attack.ledger.spent - spent)

    return attack.batches.retrying(measure)


def _seconds_by_queries(attack: Attack, seconds: float) -> float:
    """Time the start of a real search, and add the share of the model to transfer from."""
    tracer, ledger = copy.copy(attack.problem.tracer), attack.ledger
    source, tracer.transfer_from = tracer.transfer_from, None
    settings = replace(attack.settings, steps=FEWEST_STEPS)
    search = QuerySearch(
        replace(attack.problem, tracer=tracer), settings, attack.samples.for_model, 1
    )
    rows = (attack.fitted[:MINIBATCH] or attack.scored)[: attack.batches.size]
    batch = search.batch(attack.inputs(rows), rows)
    batch.stops = False
    begun, spent = time.monotonic(), ledger.spent
    batch.judge(torch.zeros_like(batch.region.low))
    with suppress(OutOfTime), ledger.until(begun + _TIMING_QUERIES * seconds):
        search.run(batch)
    each = (time.monotonic() - begun) / (ledger.spent - spent)
    if source is None:
        return each
    on_source = attack.like(replace(attack.problem, tracer=source), settings)
    return each + seconds_per_step(on_source, seconds) * 2 * settings.budget / settings.query_budget


def largest_plan(inputs: int, work: float, work_of: Callable[[TimePlan], float]) -> TimePlan:
    """Return the plan with the most inputs, and then the most steps, that `work` pays for."""

    def most(high: int, plan: Callable[[int], TimePlan]) -> int:
        low = 1
        while low < high:
            middle = (low + high + 1) // 2
            if work_of(plan(middle)) <= _USED * work:
                low = middle
            else:
                high = middle - 1
        return low

    count = most(inputs, lambda count: TimePlan(FEWEST_STEPS, count, inputs))
    return TimePlan(most(_MOST_STEPS, lambda steps: TimePlan(steps, count, inputs)), count, inputs)
