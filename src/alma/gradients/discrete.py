"""Where a pass enters the discrete world of masks and indices, moves in it, and leaves it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from alma.errors import tolerating
from alma.gradients import choices, surrogates
from alma.gradients.choices import Choice, SortedIndices
from alma.gradients.pooling import Pooling
from alma.gradients.twins import Operation, Twins
from alma.model.nested import map_tensors, tensors_in

_CASTS = frozenset(
    "to type type_as long int short char byte float double half bfloat16 cpu cuda".split()  # noqa: SIM905
)
_EQUALITIES = frozenset({"eq", "ge", "le", "isclose"})
_SHAPE_ONLY = ("_like", "new_")
# A stand-in may not suit an unusual call. The diagnosis then finds that gradient still blocked.
_UNSUITED = (RuntimeError, TypeError, IndexError, ValueError, AttributeError)


def stand_in(op: Operation, args: Any, kwargs: Any, result: Tensor, twins: Twins) -> Tensor | None:
    """Repair an operation on floats whose result has no useful derivative, if it is one."""
    with tolerating(*_UNSUITED):
        kind, soft = _soft_result(op, args, kwargs, result, twins)
        if soft is not None and soft.requires_grad:
            return twins.blend(op.site.key if kind else None, kind, result, soft)
    return None


def _soft_result(
    op: Operation, args: Any, kwargs: Any, result: Tensor, twins: Twins
) -> tuple[str, Tensor | None]:
    name, site = op.name, op.site
    kwargs = {key: value for key, value in kwargs.items() if key != "inplace"}
    if name in _EQUALITIES:
        for winner, dim in filter(None, map(twins.winners.get, args)):  # scores == scores.min()
            soft = winner.one_hot().reshape(*result.movedim(dim, -1).shape).movedim(-1, dim)
            return "", soft
    if name in ("eq", "isclose") and all(getattr(a, "requires_grad", False) for a in args[:2]):
        return "cut", surrogates.level_with(site, *args[:2])
    if name in ("sin", "cos"):
        return "misleading", surrogates.calmed(site, op.func, *args, **kwargs)
    if name in surrogates.JUMPS:
        return "zero", surrogates.JUMPS[name](site, *args, **kwargs)
    if name in ("div", "divide") and kwargs.get("rounding_mode"):
        return "zero", surrogates.divided(site, *args, **kwargs)
    if name in surrogates.TESTS:
        return "cut", surrogates.TESTS[name](site, *args, **kwargs)
    if name in _CASTS and _is_integer(result) and args[0].is_floating_point():
        # After an explicit rounding the cast changes nothing, and must not be smoothed again.
        moved = site.width(args[0], blocked=lambda _: bool((args[0] != result).any()))
        if moved is None:
            return "cut", args[0]
        return "cut", surrogates.truncated(replace(site, known=moved), args[0])
    if name == "softmax":
        return "saturated", choices.tempered_softmax(site, *args, **kwargs)
    if name in ("bernoulli", "poisson"):
        return "zero", args[0]
    if name == "normal":
        return "zero", surrogates.reparameterised(result.detach(), *args, **kwargs)
    if name == "multinomial" and result.numel() * args[0].shape[-1] == args[0].numel():
        logits = args[0].clamp(min=1e-20).log()
        report = _reporter(op, "cut", twins)
        twins.put(result, choices.choice_among(logits, -1, result, lambda: None, report))
    if name in choices.REARRANGING and (found := twins.winners.get(args[0])) is not None:
        twins.winners.put(result, found)
    return "", None


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _reporter(op: Operation, kind: str, twins: Twins) -> Callable[[Tensor], Tensor]:
    def report(soft: Tensor) -> Tensor:
        twins.sites.used(op.site.key, kind, soft)
        return soft

    return report


def note_indices(op: Operation, args: Any, kwargs: Any, result: Any, twins: Twins) -> None:
    """Give twins to the indices from an argmin, a top-k or a sort."""
    scores = args[0] if args else kwargs["input"]
    place = 2 if op.name == "topk" else 1
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis"))
    dim = -1 if dim is None and op.name in choices.RANKINGS else dim
    if type(dim) is not int or not scores.requires_grad or scores.shape[dim] < 2:
        return
    if not scores.numel():
        return
    dim %= scores.ndim
    parts = list(tensors_in(result))
    values = parts[0] if parts[0].is_floating_point() else None
    indices = None if parts[-1].is_floating_point() else parts[-1]
    if op.name in choices.PICKS:
        scores = scores if choices.PICKS[op.name] > 0 else -scores
        choice = choices.choice_among(
            scores,
            dim,
            parts[0],
            lambda: op.site.width(scores, choices.lead_movement(dim)),
            _reporter(op, "cut", twins),
        )
        if values is not None:
            twins.winners.put(values, (choice, dim))
        if indices is not None:
            twins.put(indices, choice)
    elif indices is not None:
        largest = args[3] if op.name == "topk" and len(args) > 3 else kwargs.get("largest")
        descending = args[2] if len(args) > 2 else kwargs.get("descending")
        rising = not descending if op.name != "topk" else largest is False

        def width(rank: int) -> Tensor | None:
            return op.site.width(-scores if rising else scores, choices.lead_movement(dim, rank))

        twins.put(indices, SortedIndices(scores, dim, width, _reporter(op, "sparse", twins)))
        if values is not None:
            twins.dense.put(values, scores)


def follow(op: Operation, twins: Twins) -> Any:
    """Run an operation that reads a mask or an index which has a twin."""
    args, kwargs = map_tensors(twins.live, (op.args, op.kwargs))
    result = op.func(*args, **kwargs)
    if any(mark in op.name for mark in _SHAPE_ONLY) or not any(
        map(Tensor.numel, tensors_in(result))
    ):
        return result
    with tolerating(*_UNSUITED):
        if _rearrange_indices(op, result, twins):
            return result
        soft = _soft_reading(op, args, kwargs, result, twins)
        pairs = dict(zip(map(id, tensors_in(result)), tensors_in(soft), strict=True))
        return map_tensors(lambda exact: twins.blend(None, "", exact, pairs[id(exact)]), result)
    return result


def _rearrange_indices(op: Operation, result: Any, twins: Twins) -> bool:
    """Carry a choice or a ranking through an operation that only moves indices about."""
    first, rest = op.args[0], op.args[1:]
    if op.name in ("stack", "cat"):
        joined = [twin for twin in map(twins.get, first) if isinstance(twin, Choice)]
        if len(joined) == len(first):
            twins.put(result, choices.join(op.func, joined, *rest, **op.kwargs))
        return len(joined) == len(first)
    twin = twins.get(first)
    if isinstance(twin, Pooling) and op.name in choices.REARRANGING:
        twins.put(result, twin)
        return True
    if not isinstance(twin, Choice | SortedIndices):
        return False
    if op.name in _CASTS and _is_integer(result):
        twins.put(result, twin)
        return True
    if op.name not in choices.REARRANGING:
        return False
    if isinstance(twin, SortedIndices):
        if op.name in ("getitem", "detach", "clone", "contiguous") and result.ndim == first.ndim:
            twins.put(result, twin)
            return True
        if op.name == "getitem" and result.numel() * first.shape[twin.dim] == first.numel():
            twins.put(result, twin.as_choice(result))
            return True
        twin = _single(twin, first)
    slots = op.func(twin.slots, *rest, **op.kwargs)
    for indices, moved in zip(tensors_in(result), tensors_in(slots), strict=True):
        twins.put(indices, replace(twin, slots=moved))
    return True


def _single(ranking: SortedIndices, indices: Tensor) -> Choice:
    if indices.shape[ranking.dim] != 1:
        raise ValueError("several winners are not one choice")
    return ranking.as_choice(indices)


def _soft_reading(op: Operation, args: Any, kwargs: Any, result: Any, twins: Twins) -> Any:
    def as_choice(tensor: Tensor) -> Any:
        twin = twins.get(tensor)
        twin = _single(twin, tensor) if isinstance(twin, SortedIndices) else twin
        return twin if isinstance(twin, Choice) else tensor

    def as_number(tensor: Tensor) -> Tensor:
        twin = as_choice(tensor)
        if isinstance(twin, Choice):
            return twin.as_number()
        number = twins.get(tensor)
        return number if isinstance(number, Tensor) else tensor

    name = op.name
    if name == "scatter" or name.startswith("max_unpool"):
        index, values = (args[2], args[-1]) if name == "scatter" else (args[1], args[0])
        if isinstance(pooling := twins.get(index), Pooling):
            soft = pooling.unpooled(values, result)
            twins.sites.used(pooling.site.key, "sparse", soft)
            return soft
    if name in ("scatter", "scatter_add"):
        return _scattered(twins, *args, **kwargs)
    if (
        name == "gather"
        and isinstance(twins.get(args[2]), SortedIndices)
        and args[2].shape[args[1]] > 1
    ):
        twins.dense.put(result, args[0])
        return None
    if name == "setitem" and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
        target, mask, value = map_tensors(as_number, args)
        if torch.as_tensor(value).ndim:  # one value for each chosen row, and none for the others
            return None
        mask = mask.reshape(*mask.shape, *[1] * (target.ndim - mask.ndim))
        return surrogates.LOGIC["masked_fill"](target, mask, value)
    if name == "eq" and isinstance(choice := as_choice(args[0]), Choice):  # index == arange(K)
        return choice.one_hot().squeeze(-2)[..., args[1].flatten()].reshape(result.shape)
    if name in ("getitem", "embedding"):
        table, index = args[:2] if name == "getitem" else args[1::-1]
        if isinstance(position := twins.get(index), Tensor) and _is_integer(index):
            return choices.interpolated(table, index, position)
    if name in choices.LOOKUPS and not (name == "getitem" and twins.is_discrete(args[0])):
        return choices.LOOKUPS[name](
            *map_tensors(as_choice, args), **map_tensors(as_choice, kwargs)
        )
    numbers, options = map_tensors(as_number, (args, kwargs))
    if name in _CASTS or name in ("detach", "data"):
        return numbers[0].to(result.device)
    if name == "where" and args[0].dtype != torch.bool:  # the method form: yes.where(mask, no)
        numbers = (numbers[1], numbers[0], *numbers[2:])
    if name in surrogates.LOGIC and (
        result.dtype == torch.bool or name in ("where", "masked_fill")
    ):
        return surrogates.LOGIC[name](*numbers, **options)
    if name in surrogates.TESTS:
        return surrogates.TESTS[name](op.site, *numbers, **options)
    return op.func(*numbers, **options)


def _scattered(
    twins: Twins, base: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None
) -> Tensor | None:
    twin, source = twins.get(index), value if src is None else src
    if isinstance(twin, SortedIndices):
        share = twin.membership(index)
    elif isinstance(twin, Choice):
        share = twin.one_hot().transpose(dim % index.ndim, -1).squeeze(-1)
    else:
        return None
    if isinstance(source, Tensor):
        dense = twins.dense.get(source)
        source = source.float().mean(dim, keepdim=True) if dense is None else dense
    return None if share is None else surrogates.LOGIC["where"](share, source, base)
