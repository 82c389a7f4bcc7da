"""Find a model's discrete codes: the roundings, signs and picks that determine its output."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from alma.errors import AlmaError
from alma.gradients.decisions import NEAREST, Decision
from alma.gradients.rules import identify, rule_for
from alma.gradients.rules.rule import Arguments
from alma.gradients.sites import Key
from alma.model import Tracer, Wanted
from alma.model.layout import EncoderFinished
from alma.model.nested import tensors_in
from alma.rows import generator_for, row_mean, spread

Visit = Callable[[Key, Decision, Tensor, Tensor], None]
"""Takes a decision's place, its kind, the value that decides it, and its result."""

_LOCAL = 0.4
"""The value of `_apart` above which an axis of the codes counts as spatial: noise in opposite
corners of the input then moves different parts of that axis."""
_MOST_HEADS = 16


class _Deciding(TorchFunctionMode):
    """Calls `visit` after every operation that makes codes, or only after those at `only`."""

    def __init__(self, visit: Visit, only: Collection[Key] | None = None) -> None:
        super().__init__()
        self._visit = visit
        self._only = only
        self._calls = Counter[str]()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, _ = identify(func, kwargs)
        rule = rule_for(name)
        self._calls[name] += 1
        key = name, self._calls[name]
        if rule.code is None or (self._only is not None and key not in self._only):
            return func(*args, **kwargs)
        before = Arguments(args, kwargs)
        if args and isinstance(args[0], Tensor):  # which the call or the model may overwrite
            before = Arguments((args[0].clone(), *args[1:]), kwargs)
        result = func(*args, **kwargs)
        value = before.given(*rule.code_argument)
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim):
            return result
        code = rule.code(value, before, result)
        if code is None:
            return result
        if rule.leaves_remainder:
            rounded = (value - result).detach()
            visited = rounded.clone()
            self._visit(key, code.decision, code.values, visited)
            result.data += rounded - visited  # zero, unless the visit has overwritten the code
        else:
            self._visit(key, code.decision, code.values, list(tensors_in(result))[-1])
        return result


@dataclass(frozen=True)
class CodeSite:
    """One operation that makes codes, and how its values are laid out."""

    key: Key
    kind: Decision
    batch_axis: int = 0
    heads: int = 1
    """How many codebook heads, each over the same positions, the model merged into its batch."""
    within: tuple[int, ...] = ()
    """The axes of `rows` that lie within one position, such as its channels."""

    def rows(self, value: Tensor, count: int) -> Tensor:
        """Put the inputs first, also where the model merged their axis with others."""
        return value.movedim(self.batch_axis, 0).unflatten(0, (count, self.heads, -1))

    def by_position(self, codes: Tensor) -> Tensor:
        """Arrange one number for each code as inputs × positions… × the codes of a position."""
        grid = [axis for axis in range(1, codes.ndim) if axis not in self.within]
        shape = [codes.shape[axis] for axis in grid]
        return codes.permute(0, *grid, *self.within).reshape(len(codes), *shape, -1)


@dataclass(frozen=True)
class Codes:
    sites: tuple[CodeSite, ...]

    @property
    def description(self) -> str:
        kinds = Counter(f"{site.kind.words} ({site.key[0]})" for site in self.sites)
        listed = ", ".join(kind + f" × {count}" * (count > 1) for kind, count in kinds.items())
        return f"The tokens were found to come from: {listed}."

    @contextmanager
    def watching(self, module: nn.Module, seen: list[Tensor], stop: bool) -> Iterator[None]:
        """Collect the value that decides each site. See `Wanted.watch`."""

        def visit(key: Key, kind: Decision, value: Tensor, result: Tensor) -> None:
            seen.append(value)
            if stop and len(seen) == len(self.sites):
                raise EncoderFinished

        with _Deciding(visit, {site.key for site in self.sites}):
            yield
        if len(seen) != len(self.sites):
            raise AlmaError(
                "The model makes its codes by different steps for different inputs, so they cannot "
                "be compared. Give a goal of your own that reads the indices which it returns."
            )


@dataclass(frozen=True)
class _Pass:
    output: Tensor
    kinds: dict[Key, Decision]
    values: dict[Key, Tensor]
    results: dict[Key, Tensor]


@torch.no_grad()
def find_codes(tracer: Tracer, sample: Tensor, at: str | None) -> Codes:
    """Find the operations whose results determine the output.

    Copy every discrete result from one input's pass into another's, which should then give the
    first one's output. Then drop each result that is not needed for that.
    """
    if at is not None and at not in dict(tracer.model.module.named_modules()):
        known = ", ".join([name for name, _ in tracer.model.module.named_modules() if name][:12])
        raise AlmaError(f"The model has no submodule {at!r}. Name one such as: {known}.")
    inputs = sample[torch.arange(2) % len(sample)]
    others = _disturbed(inputs.flip(0, -1), 1.0, tracer.bounded)
    first = _run(tracer, inputs, at, {})

    def moved(held: Collection[Key]) -> float:
        output = _run(tracer, others, at, {key: first.results[key] for key in held}).output
        return float((output - first.output).norm()) if output.shape == first.output.shape else 1e30

    needed = list(first.results)
    whole, left = moved(()), moved(needed)
    # Last first: of two operations with the same codes, the earlier reads the unrounded values.
    for key in reversed(list(needed)):
        if moved(rest := [other for other in needed if other != key]) <= left + 1e-4 * whole:
            needed = rest
    if not (needed and left < 0.5 * whole):
        place = "the model's output" if at is None else f"the output of {at}"
        raise AlmaError(
            f"The goal tokens needs discrete codes, and no nearest code, rounding or sign decides "
            f"{place}. If the model has a quantiser, name it: --goal tokens:NAME, or "
            "alma.goals.Tokens(at=NAME)."
        )
    larger = _run(tracer, sample[torch.arange(3) % len(sample)], at, {})
    sites = [CodeSite(key, first.kinds[key], _batch_axis(first, larger, key)) for key in needed]
    return Codes(tuple(_with_positions(tracer, inputs, first, sites)))


def _run(tracer: Tracer, inputs: Tensor, at: str | None, held: dict[Key, Tensor]) -> _Pass:
    made, outputs = _Pass(inputs, {}, {}, {}), list[Tensor]()

    def visit(key: Key, kind: Decision, value: Tensor, result: Tensor) -> None:
        if key in held and held[key].shape == result.shape:
            result.data.copy_(held[key])
        made.kinds[key], made.values[key], made.results[key] = kind, value, result.clone()

    def keep(module: nn.Module, args: Any, returned: Any) -> None:
        outputs.extend(list(tensors_in(returned))[:1])

    @contextmanager
    def watch(module: nn.Module, seen: list[Tensor], stop: bool) -> Iterator[None]:
        with ExitStack() as hooks, _Deciding(visit):
            if at is not None:
                hooks.enter_context(module.get_submodule(at).register_forward_hook(keep))
            yield

    output = tracer.trace(inputs, Wanted(watch=watch), range(len(inputs))).output
    return replace(made, output=torch.cat([t.flatten().float() for t in outputs or [output]]))


def _batch_axis(two: _Pass, three: _Pass, key: Key) -> int:
    sides = zip(two.values[key].shape, three.values.get(key, two.values[key]).shape, strict=True)
    return next((axis for axis, (small, large) in enumerate(sides) if small != large), 0)


def _with_positions(
    tracer: Tracer, inputs: Tensor, clean: _Pass, sites: list[CodeSite]
) -> Iterator[CodeSite]:
    """Find which axes of each site hold positions, and which lie within one position.

    Disturb two opposite corners of the input in turn. Each moves only the positions near it, but
    both move every channel.
    """
    corner, axes = torch.zeros_like(inputs), range(min(2, inputs.ndim - 1), inputs.ndim)
    part = corner
    for axis in axes:
        part = part.narrow(axis, 0, -(-inputs.shape[axis] // 3))
    part.fill_(0.1)
    passes = [
        _run(tracer, _disturbed(inputs, size, tracer.bounded), None, {})
        for size in (corner, corner.flip(*axes))
    ]
    for site in sites:
        moves = [site.rows(p.values[site.key] - clean.values[site.key], 2).abs() for p in passes]
        first, last = (move.sum(-1) if site.kind is NEAREST else move for move in moves)
        site, first, last = _with_heads(site, first, last)
        long = [axis for axis in range(1, first.ndim) if first.shape[axis] > 1]
        apart = {axis: _apart(first, last, axis) for axis in long}
        if (most := max(apart.values(), default=0)) > _LOCAL:
            grid = [axis for axis in long if apart[axis] > 0.6 * most]
        else:  # every position sees the whole input, as in a transformer, whose channels are last
            grid = long if site.kind is NEAREST else long[:-1] or long
        yield replace(site, within=tuple(a for a in range(1, first.ndim) if a not in grid))


def _with_heads(site: CodeSite, first: Tensor, last: Tensor) -> tuple[CodeSite, Tensor, Tensor]:
    """Give codebook heads their own axis, if the model folded them into its batch axis."""
    length = first.shape[2] if _apart(first, last, 2) > _LOCAL else 1
    for heads in (count for count in range(_MOST_HEADS, 1, -1) if length % count == 0):
        split = [moves[:, 0].unflatten(1, (heads, -1)) for moves in (first, last)]
        if _apart(split[0], split[1], 1) < _LOCAL / 2:
            return replace(site, heads=heads), split[0], split[1]
    return site, first, last


def _apart(first: Tensor, last: Tensor, axis: int) -> float:
    """Return from 0 to 1 how differently two disturbances are spread along an axis."""
    spreads = (row_mean(moves.movedim(axis, 0)) for moves in (first, last))
    one, other = (along / along.sum().clamp(min=1e-30) for along in spreads)
    return float((one - other).abs().sum()) / 2


def _disturbed(inputs: Tensor, size: Tensor | float, bounded: bool) -> Tensor:
    noise = torch.randn(inputs.shape, generator=generator_for("codes")).to(inputs)
    scale = spread(row_mean(inputs.square()).sqrt(), inputs).clamp(min=0.1 * bounded + 1e-6)
    disturbed = inputs + 0.3 * size * scale * noise
    return disturbed.clamp(0, 1) if bounded else disturbed
