"""The tensors that cross module boundaries in one pass, and which were computed from which."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from alma.model import Tracer
from alma.model.layout import hookable
from alma.model.nested import tensors_in
from alma.model.returns import Path, float_tensors


@dataclass(frozen=True)
class FlowPoint:
    """One tensor that one call of a module reads (`before`) or returns (`in`)."""

    name: str
    kind: str
    place: str
    path: Path = ()


INPUT, OUTPUT = FlowPoint("", "", "before"), FlowPoint("", "", "after")
Visit = Callable[[FlowPoint, Tensor], None]


@contextmanager
def at_boundaries(tracer: Tracer, visit: Visit, only: Collection[FlowPoint] = ()) -> Iterator[None]:
    """Show `visit` what every layer reads, and what every layer and block returns.

    With `only`, the modules that have none of those points are spared their hooks.
    """
    wanted = {point.name.partition("#")[0] for point in only}
    counts = Counter[tuple[str, str]]()

    def cross(name: str, place: str, module: nn.Module, *passed: Any) -> None:
        counts[name, place] += 1
        call = f"{name}#{counts[name, place]}" if counts[name, place] > 1 else name
        for path, tensor in float_tensors(passed if place == "before" else passed[-1]):
            visit(FlowPoint(call, type(module).__name__, place, path), tensor)

    layers = {tap.module for tap in tracer.layers()}
    with ExitStack() as hooks:
        for name, module in hookable(tracer.model.module):
            if not name or (wanted and name.partition("#")[0] not in wanted):
                continue
            if module in layers:
                enter = partial(cross, name, "before")
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            # A block's own code, such as a residual sum, shows in what the block returns.
            if module in layers or not tracer.model.hints.layers:
                hooks.enter_context(module.register_forward_hook(partial(cross, name, "in")))
        yield


class Flow(TorchFunctionMode):
    """Around one pass, with `visit` at its boundaries, this finds each point's nearest sources.

    A tensor that crosses several boundaries unchanged is a point only at the first.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[FlowPoint, frozenset[FlowPoint]] = {}
        """In the order of execution."""
        self._shapes: dict[FlowPoint, tuple[int, ...]] = {}
        self._origins, self._unchanged = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def visit(self, point: FlowPoint, tensor: Tensor) -> None:
        if tensor in self._unchanged:
            return
        # What came out of TorchScript or NumPy has no known origin. Take the latest point.
        self.sources[point] = self._origins.get(tensor) or frozenset(list(self.sources)[-1:])
        self._shapes[point] = tuple(tensor.shape)
        self._origins[tensor], self._unchanged[tensor] = frozenset([point]), True

    def batch_axis(self, point: FlowPoint, tensor: Tensor) -> int | None:
        """Return the batch axis of `tensor`: the one axis whose size differs from the recorded
        pass, which had another number of rows."""
        seen = self._shapes[point]
        if len(seen) != tensor.ndim:
            return None
        grown = [axis for axis, size in enumerate(seen) if tensor.shape[axis] != size]
        return grown[0] if len(grown) == 1 else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        origins = frozenset().union(*(self._origins.get(t, ()) for t in tensors_in((args, kwargs))))
        for tensor in tensors_in(args[0] if func is Tensor.__setitem__ else result):
            self._origins[tensor] = origins
            self._unchanged.pop(tensor, None)
        return result
