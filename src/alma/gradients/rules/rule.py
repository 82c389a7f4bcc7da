"""What alma can know about an operator, and the calls that such knowledge is applied to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from alma.gradients.curves import CurveShape
from alma.gradients.decisions import Decision
from alma.gradients.margins import Margin
from alma.gradients.sites import Site
from alma.gradients.twins import Twins


@dataclass(frozen=True)
class Arguments:
    """The arguments of one call."""

    args: Any
    kwargs: dict[str, Any]

    def given(self, place: int, *names: str, default: Any = None) -> Any:
        """Return the argument at `place`, or else the keyword with one of `names`."""
        if len(self.args) > place:
            return self.args[place]
        for name in names:
            if name in self.kwargs:
                return self.kwargs[name]
        return default


@dataclass(frozen=True)
class Operation(Arguments):
    """One call of an operator in a repaired pass."""

    name: str
    func: Callable[..., Any]
    site: Site
    rule: "Rule"

    def with_arguments(self, args: Any, kwargs: dict[str, Any]) -> "Operation":
        return Operation(args, kwargs, self.name, self.func, self.site, self.rule)


class Soft(NamedTuple):
    """A smooth version of an operation's result."""

    kind: str
    """The kind of `Blocker` that it repairs. Empty where another operation is the blocker."""
    values: Tensor | None


class Code(NamedTuple):
    """How a call makes discrete codes, and the values that decide them."""

    decision: Decision
    values: Tensor


Surrogate = Callable[[Operation, Tensor, Twins], Soft | None]
MarginReader = Callable[[Tensor, Arguments], list[Margin]]
CodeReader = Callable[[Tensor, Arguments, Any], Code | None]


@dataclass(frozen=True)
class Rule:
    """Everything that is special about one operator. Most need only a few of these fields."""

    names: tuple[str, ...]
    """All its spellings, as `identify` returns them."""

    surrogate: Surrogate | None = None
    """From a call on floats and its result: a smooth result, whose derivative is used instead."""
    margin: MarginReader | None = None
    """From its first argument and the call: a margin for each way in which it can switch."""
    code: CodeReader | None = None
    """From the argument that decides, the call and its result: the codes that it makes, if any."""
    code_argument: tuple[int, str] = (0, "input")
    """The place and the keyword of the argument that decides its code."""
    leaves_remainder: bool = False
    """Whether it returns what a rounding leaves over, so that its code is input minus result."""

    record: Callable[[Operation, Any, Twins], None] | None = None
    """From a call on floats and its result: note which options won, for later look-ups."""
    carry: Callable[[Operation, Any, Twins], bool] | None = None
    """For a call that only rearranges indices: attach their differentiable stand-ins (`Twins`) to
    its result. It returns True if that worked."""
    follow: Callable[[Operation, Any, Twins], Any] | None = None
    """For a call that reads a mask or an index with a differentiable stand-in: the smooth version
    of its result. Without this, the operator itself is run on the stand-ins."""

    curve: CurveShape | None = None
    """Its shape, if it treats each entry by itself and so can be part of a `Curve`."""
    steers: Callable[[Arguments], bool] | None = None
    """Whether a call lets the data choose which operations run next, or their shapes."""
    exports: bool = False
    """Whether it hands a tensor's values to Python or NumPy."""
    detaches: bool = False
    """Whether it returns its input without the graph."""
    picks: bool = False
    """Whether it reduces scores to one winner."""


def smoothed_by(function: Callable[..., Tensor | None], kind: str) -> Surrogate:
    """Make a surrogate from `function(site, *the operator's arguments)`.

    `kind` is "zero" for an operator that returns floats, and "cut" for one that does not.
    """

    def surrogate(op: Operation, result: Tensor, twins: Twins) -> Soft:
        kwargs = {key: value for key, value in op.kwargs.items() if key != "inplace"}
        return Soft(kind, function(op.site, *op.args, **kwargs))

    return surrogate


def on_twins(function: Callable[..., Any], op: Operation, twins: Twins) -> Any:
    """Call `function` with the operation's arguments, its masks and indices as smooth numbers."""
    args, kwargs = twins.as_numbers((op.args, op.kwargs))
    return function(*args, **kwargs)
