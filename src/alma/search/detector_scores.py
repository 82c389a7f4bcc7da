"""A detector's scores on inputs that nobody attacks."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from alma.data import Samples
from alma.model import Tracer
from alma.problem.goals.alarms import Alarm
from alma.search.batch_size import BatchSize


@torch.no_grad()
def scores_on(
    goal: Alarm, tracer: Tracer, samples: Samples, indices: Sequence[int] | None = None
) -> torch.Tensor:
    wanted = replace(goal.wanted, served=True)

    def scored(rows: list[int]) -> torch.Tensor:
        inputs = samples.take(rows).to(tracer.device)
        return goal.clean(tracer, inputs, rows, rows, wanted).score.cpu()

    batches = BatchSize.suited_to(tracer, samples, 1 if samples.mixed else None)
    return torch.cat(list(batches.over(indices or range(len(samples)), scored)))
