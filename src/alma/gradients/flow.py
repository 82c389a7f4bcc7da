"""Find out whether every batch takes the same way through a model, with one row per input."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from alma.gradients.passes import repaired_trace
from alma.gradients.rules.rule import Operation
from alma.gradients.survey import Survey
from alma.gradients.trials import failures_as_none
from alma.model import Tracer, Wanted
from alma.model.layout import Tap
from alma.model.returns import first_tensor
from alma.model.tracer import tapping


class _Counter:
    """A `Watcher` that counts operations."""

    calls = 0

    def before(self, op: Operation, args: Any, kwargs: Any) -> Any:
        self.calls += 1
        return args

    def after(self, op: Operation, result: Any) -> None: ...


def is_irregular(tracer: Tracer, sample: Tensor, whole: bool) -> bool:
    """Whether the model branches on its data, splits its batch, or loops over the rows."""

    def course(rows: list[int]) -> tuple[bool, int]:
        survey, counter = Survey(tracer.model.module), _Counter()
        own = tracer.on(tracer.indices and [tracer.indices[row] for row in rows])
        repaired_trace(own, sample[rows].requires_grad_(), Wanted(whole), rows, survey, counter)
        return survey.branches, counter.calls + len(survey.left)

    one, two = (failures_as_none(course, rows) for rows in ([0], [0, len(sample) - 1]))
    return one is not None and two is not None and (two[0] or one != two)


def with_steady_layers(tracer: Tracer, whole: bool, *batches: Tensor) -> Tracer:
    """Return a tracer that records only the layers which see every row of each of `batches`, and
    return the same shape for all of them."""
    layout, shapes = tracer.layout, list[dict[str, torch.Size]]()

    def note(tap: Tap, returned: Any) -> None:
        tensor = first_tensor(returned)
        usual = tensor is not None and tensor.numel() and tensor.ndim == tap.rank
        if tensor is not None and usual and tensor.shape[tap.batch_axis] % len(batches[0]) == 0:
            shapes[-1][tap.name] = tensor.shape

    for batch in batches:
        shapes.append({})
        with torch.no_grad(), tapping(layout.layers, note):
            tracer.trace(batch, Wanted(whole), range(len(batch)))

    def steady(tap: Tap) -> bool:
        return tap.name in shapes[0] and len({seen.get(tap.name) for seen in shapes}) == 1

    depth = sum(map(steady, layout.layers[: layout.encoder_depth]))
    tracer = copy.copy(tracer)
    tracer.layout = replace(
        layout, layers=tuple(filter(steady, layout.layers)), encoder_depth=depth
    )
    return tracer
