"""Read, differentiate and force the margins of a model's operations.

A *branch* is one way in which one operation can switch, such as a comparison turning true or a
ReLU's input turning positive. Its *margin* is how far a value lies past that point. Margins are
arranged as inputs × units × positions, where a unit is a channel, a feature or an option.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alma.gradients import places
from alma.gradients.diagnosis import Diagnosis
from alma.gradients.margins import Margin, MarginKind
from alma.gradients.repair import Watcher
from alma.gradients.rules.rule import Arguments, Operation
from alma.gradients.sites import Key, Relaxation
from alma.gradients.trials import input_gradient
from alma.model import Trace, Tracer, Wanted
from alma.model.nested import tensors_in
from alma.rows import derive_seed, generator_for

_LEAST_SHARE = 0.1
"""The least that a pass is taken to cost, as a share of a whole one, however early it ends."""
_FEW_NUMBERS = 4
"""A rounding is a branch only if it has at most so many values for each input."""


class Address(NamedTuple):
    """Identifies a branch from one pass to the next."""

    key: Key
    visit: int
    """Which call with that key, counted from 1."""
    way: int
    """Which of that operation's margins."""


@dataclass(frozen=True)
class Branch:
    """One way in which one operation can switch, and how its margins are laid out.

    `kind`, `depth` and `levels_off` are copied from its `Margin`.
    """

    address: Address
    name: str
    """The operation and its place, in words."""
    kind: MarginKind
    depth: float
    levels_off: bool
    axis: int | None
    """The axis of its units, or None if it has only one."""
    units: int
    chooses: bool
    """Whether its units compete, as the options of an argmax do."""

    def arranged(self, values: Tensor, rows: int) -> Tensor | None:
        """Return the margins as rows × units × positions, if they still have that many units."""
        if self.axis is None:
            return values.reshape(rows, 1, -1)
        if values.shape[self.axis :][:1] != (self.units,):
            return None
        return values.movedim(self.axis, -1).reshape(rows, -1, self.units).transpose(1, 2)

    def scattered(self, per_unit: Tensor, like: Tensor) -> Tensor:
        """Undo `arranged`, for one value per row and unit."""
        moved = like[..., None] if self.axis is None else like.movedim(self.axis, -1)
        each = like.numel() // per_unit.numel()
        whole = per_unit[:, None].expand(-1, each, -1).reshape(moved.shape)
        return whole[..., 0] if self.axis is None else whole.movedim(-1, self.axis)


@dataclass
class MarginRange:
    """The extremes of one branch's margins in one pass. Tensors are rows × units."""

    shape: torch.Size
    positions: int
    top: Tensor
    """The largest margin over the positions."""
    bottom: Tensor
    influence: Tensor
    """How strongly the output follows the operation's result."""


class _Found(BaseException):
    """Ends a pass at a branch. Not an Exception, so that the model cannot swallow it."""


@dataclass
class _Visitor:
    """Calls `visit` with the margins of every operation, or only of those at `only`."""

    rows: int
    visit: Callable[[Address, Margin], Tensor | None]
    """Returns what to add to the operation's first argument, if anything."""
    only: Collection[Address] = ()
    on_result: Callable[[Any], None] = lambda _: None
    work: int = 0
    """The multiplications so far, roughly."""
    _visits: Counter[Key] = field(default_factory=Counter)

    def before(self, op: Operation, args: Any, kwargs: Any) -> Any:
        key = op.site.key
        self._visits[key] += 1
        if self.only and all((key, self._visits[key]) != at[:2] for at in self.only):
            return args
        for way, margin in enumerate(_margins(op, args, kwargs, self.rows)):
            address = Address(key, self._visits[key], way)
            if not self.only or address in self.only:
                shift = self.visit(address, margin)
                args = args if shift is None else (args[0] + shift, *args[1:])
        return args

    def after(self, op: Operation, result: Any) -> None:
        self.work += _multiplications(op, result)
        self.on_result(result)


def _margins(op: Operation, args: Any, kwargs: Any, rows: int) -> list[Margin]:
    """Return a margin for each way in which an operation can switch. Most have none."""
    if op.rule.margin is None or not args:
        return []
    z = args[0]
    if not (isinstance(z, Tensor) and z.is_floating_point() and z.numel()):
        return []
    margins = op.rule.margin(z, Arguments(args, kwargs))
    if z.numel() > _FEW_NUMBERS * rows:
        return [margin for margin in margins if margin.kind != "number"]
    return margins


def _multiplications(op: Operation, result: Any) -> int:
    values = sum(tensor.numel() for tensor in tensors_in(result))
    weights = [tensor for tensor in tensors_in(op.args[1:]) if tensor.ndim > 1 and tensor.numel()]
    if weights and op.name.startswith(("conv", "linear")):
        return values * weights[0].shape[1:].numel()
    return values * (weights[0].shape[-2] if weights and op.name in ("matmul", "mm", "bmm") else 1)


class Branches:
    """The branches of one model. With `alone`, inputs run one at a time, as a model needs if the
    rows of its tensors are not its inputs."""

    def __init__(self, tracer: Tracer, diagnosis: Diagnosis, whole: bool, alone: bool) -> None:
        self.known: dict[Address, Branch] = {}
        self.shares: dict[Address, float] = {}
        """For each branch: how much of a pass's work comes before it."""
        self.alone = alone
        self._tracer = tracer
        self._diagnosis = diagnosis
        self._wanted = Wanted(output=whole)

    def parts(self, count: int, most: int | None = None) -> Iterator[slice]:
        """Split `count` inputs into the batches that can run together."""
        size = 1 if self.alone else most or count or 1
        return (slice(first, first + size) for first in range(0, count, size))

    def seeds(self, indices: Sequence[int]) -> list[int]:
        return [derive_seed("gates", index) for index in indices]

    def read(
        self, points: Tensor, indices: Sequence[int], weigh: bool
    ) -> dict[Address, MarginRange]:
        """Read every branch in one pass. With `weigh`, find each unit's influence too."""
        rows, found = len(points), dict[Address, MarginRange]()
        waiting: list[tuple[Branch, MarginRange]] = []
        work_before: dict[Address, int] = {}

        def visit(address: Address, margin: Margin) -> None:
            values = margin.values.detach()
            apart = rows == 1 or (values.ndim and len(values) % rows == 0 and margin.axis != 0)
            if apart and address not in self.known:
                self.known[address] = self._branch(address, margin)
            arranged = self.known[address].arranged(values, rows) if apart else None
            if arranged is not None:
                low, top = arranged.aminmax(dim=2)
                found[address] = MarginRange(values.shape, arranged.shape[2], top, low, 0 * top)
                waiting.append((self.known[address], found[address]))
                work_before[address] = visitor.work

        def on_result(result: Any) -> None:
            for branch, reading in waiting if weigh and isinstance(result, Tensor) else ():
                if result.requires_grad and result.shape == reading.shape:
                    result.register_hook(_weigher(branch, reading))
            waiting.clear()

        points = points.clone().requires_grad_()
        visitor = _Visitor(rows, visit, on_result=on_result)
        trace = self._run(points, indices, visitor)
        for address, work in work_before.items():
            self.shares.setdefault(address, max(work / max(visitor.work, 1), _LEAST_SHARE))
        if weigh:
            draws = generator_for("influence")
            probes = [end * torch.randn(end.shape, generator=draws).to(end) for end in trace.ends]
            input_gradient(torch.stack([probe.sum() for probe in probes]).sum(), points)
        return found

    def margins(
        self, branches: Collection[Branch], points: Tensor, indices: Sequence[int]
    ) -> dict[Address, Tensor | None]:
        """Run the model up to the last of `branches`, and return the margins of those it meets."""
        wanted, found = (
            {branch.address: branch for branch in branches},
            dict[Address, Tensor | None](),
        )

        def visit(address: Address, margin: Margin) -> None:
            # A copy, since the model runs on and may overwrite the operation's argument.
            found[address] = wanted[address].arranged(margin.values.clone(), len(points))
            if len(found) == len(wanted):
                raise _Found

        with suppress(_Found):
            self._run(
                points, indices, _Visitor(len(points), visit, wanted), self.share_to(branches)
            )
        return found

    def share_to(self, branches: Collection[Branch]) -> float:
        """Return the cost of `margins`, in steps for each input."""
        return max(self.shares[branch.address] for branch in branches)

    def forcing(self, branch: Branch, shifts: Tensor) -> Watcher:
        """Return a watcher that raises the margins of each row's units by `shifts`."""

        def visit(_: Address, margin: Margin) -> Tensor:
            return margin.sign * branch.scattered(shifts, margin.values).to(margin.values.dtype)

        return _Visitor(len(shifts), visit, [branch.address])

    def _run(
        self, points: Tensor, indices: Sequence[int], watcher: Watcher, share: float = 1.0
    ) -> Trace:
        tracer, exact = self._tracer.on(indices), Relaxation.even(points, 2)
        wanted = replace(self._wanted, share=share)
        return self._diagnosis.trace(tracer, points, wanted, self.seeds(indices), exact, watcher)

    def _branch(self, address: Address, margin: Margin) -> Branch:
        axis = _unit_axis(margin.values, self.alone) if margin.axis is None else margin.axis
        module, source = places.in_words(self._tracer.model.module)
        name = f"{address.key[0]} in {module or 'the model’s forward'}"
        units = 1 if axis is None else margin.values.shape[axis]
        name += f" ({source})" if source else ""
        shape = margin.kind, margin.depth, margin.levels_off
        return Branch(address, name, *shape, axis, units, chooses=margin.axis is not None)


def _weigher(branch: Branch, reading: MarginRange) -> Callable[[Tensor | None], None]:
    def weigh(gradient: Tensor | None) -> None:
        arranged = None if gradient is None else branch.arranged(gradient, len(reading.top))
        if arranged is not None:
            reading.influence = arranged.norm(dim=2)

    return weigh


def _unit_axis(values: Tensor, alone: bool) -> int | None:
    """Guess which axis holds the channels or features."""
    if values.ndim < 2:
        return 0 if values.ndim and alone else None
    if values.ndim != 3 or values.shape[1] == 1:
        return 1
    # Channels may come before or after time. Each has its own bias, so their means vary more.
    spreads = [values.mean((0, other)).var(correction=0) for other in (2, 1)]
    return 1 if values.shape[2] > 1 and spreads[0] > spreads[1] else 2
