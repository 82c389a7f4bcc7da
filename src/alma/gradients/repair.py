"""The function mode that carries a gradient through operations that have none.

The model sees the tensors it would always see. Where one has lost its graph (through `detach`,
`no_grad`, a comparison, an integer cast or an argmin), we keep a differentiable stand-in, its
*twin*, and hand that to whichever operation reads the tensor next. Values stay exact and only
derivatives change, as in BPDA (Athalye, Carlini and Wagner, 2018), unless the search asks for a
relaxed pass, in which the values move towards the smooth ones too.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alma.gradients import choices, discrete, places
from alma.gradients.curves import Curve, CurveShape
from alma.gradients.outside import Border
from alma.gradients.rules import identify, rule_for
from alma.gradients.rules.rule import Operation
from alma.gradients.sites import Key, Site, Sites
from alma.gradients.tensor_notes import TensorNotes
from alma.gradients.twins import Twins
from alma.model.nested import map_tensors, tensors_in

_ABOUT_THE_GRAPH = frozenset(
    """requires_grad grad grad_fn is_leaf _version _base set register_hook retain_grad backward
    repr format dlpack is_inference""".split()  # noqa: SIM905
)
_ABOUT_THE_LAYOUT = frozenset("shape size dim ndim numel len dtype device".split())  # noqa: SIM905
_LAYERS = frozenset(
    """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear batch_norm
    group_norm layer_norm""".split()  # noqa: SIM905
)
"""The commonest operators that have no rule. For speed they run untouched, unless an input has to
be swapped for its differentiable stand-in."""
_LONGEST_CURVE = 24


class Watcher(Protocol):
    """Sees each operation on floats that depend on the input."""

    def before(self, op: Operation, args: Any, kwargs: Any) -> Any:
        """Return the arguments to run it with."""

    def after(self, op: Operation, result: Any) -> None: ...


class Repair(TorchFunctionMode):
    def __init__(self, sites: Sites, watcher: Watcher | None = None) -> None:
        super().__init__()
        self.twins = Twins(sites)
        self.paused = 0
        """While above 0, operations run untouched, as in a module that has a user's surrogate."""
        self._sites = sites
        self._watcher = watcher
        self._border = Border(self.twins)
        self._calls: Counter[tuple[str, Hashable]] = Counter()
        self._curves: TensorNotes[Curve] = TensorNotes()
        self._derived: TensorNotes[bool] = TensorNotes()
        """The masks and indices that depend on the input, with a twin or without."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, in_place = identify(func, kwargs)
        if self.paused or name in _ABOUT_THE_GRAPH or name in _ABOUT_THE_LAYOUT:
            return func(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        self._border.arrive(inputs)
        if name in _LAYERS and not self._watcher and self._keeps_its_graph(inputs):
            return func(*args, **kwargs)
        live = any(map(self.twins.is_live, inputs))
        if not (live or any(map(self._derived.get, inputs))):
            return func(*args, **kwargs)
        op = Operation(args, kwargs, name, func, self._site(name), rule_for(name))
        if op.rule.steers and op.rule.steers(op):
            self._sites.decides()
        if live and name != "truth":
            result = self._repaired(op, inputs, in_place)
        else:
            result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            if not tensor.is_floating_point():
                self._derived.put(tensor, True)
        return result

    def _keeps_its_graph(self, inputs: list[Tensor]) -> bool:
        recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        plain = (t.is_floating_point() and not self.twins.is_replaced(t) for t in inputs)
        return recording and all(plain)

    def _repaired(self, op: Operation, inputs: list[Tensor], in_place: bool) -> Any:
        if op.rule.exports or _hands_integers_to_a_library(op, inputs):
            return self._export(op)
        tracked = torch.is_grad_enabled() and not op.rule.detaches
        native = any(tensor.requires_grad for tensor in inputs)
        if tracked and native and not (in_place or torch.is_inference_mode_enabled()):
            return self._run(op, inputs)
        with torch.inference_mode(False), torch.enable_grad():
            if in_place:
                return self._overwrite(op, tracked)
            result = self._run(op, inputs)
            if native and tracked:
                return result
            if not native:
                cut = None
            elif op.rule.detaches:
                cut = op.site.key
            else:
                cut = ("no_grad", op.site.key[1])
            return map_tensors(lambda tensor: self._hide(tensor, cut), result)

    def _site(self, name: str) -> Site:
        place = places.here()
        self._calls[name, place] += 1
        call = 0 if self._sites.measured.irregular else self._calls[name, place]
        return Site(self._sites, (name, (place, call)))

    def _export(self, op: Operation) -> Any:
        """Hand a tensor's values to Python, or to a library's own operator."""
        tensor, *rest = op.args
        if self._watcher and tensor.is_floating_point():
            with torch.inference_mode(False), torch.enable_grad():
                live = self.twins.live(tensor)
                watched = self._watcher.before(op, (live,), {})[0]
            tensor = tensor if watched is live else watched
        handed = tensor.detach() if op.name == "item" else self._border.leave(op.site, tensor)
        return op.func(handed, *rest, **op.kwargs)

    def _run(self, op: Operation, inputs: list[Tensor]) -> Any:
        """Run `op` so that its result has a gradient. A mask or an index cannot carry one, so it
        gets a differentiable stand-in in `twins`."""
        twins = self.twins
        if any(map(twins.is_discrete, inputs)):
            return discrete.follow(op, twins)
        if op.rule.detaches:
            source = twins.live(op.args[0])
            return source.view_as(source)
        args = op.args
        kwargs = op.kwargs
        if any(map(twins.is_replaced, inputs)):
            args, kwargs = map_tensors(twins.live, (args, kwargs))
        if self._watcher:
            args = self._watcher.before(op, args, kwargs)
        result = op.func(*args, **kwargs)
        if self._watcher:
            self._watcher.after(op, result)
        called = op.with_arguments(args, kwargs)
        if op.rule.record:
            op.rule.record(called, result, twins)
        if not isinstance(result, Tensor) or not result.numel():
            return result
        if op.rule.curve:
            self._carry_dense(op, result)
        repaired = discrete.with_surrogate(called, result, twins)
        if repaired is None and op.rule.curve and self._sites.wants_curves:
            repaired = self._follow_curve(called, op.rule.curve, result)
        if repaired is None:
            return result
        return repaired

    def _carry_dense(self, op: Operation, result: Tensor) -> None:
        """Where a function such as ReLU reads top-k values, apply it to all the scores too."""
        if not op.args:
            return
        first, *rest = op.args
        dense = self.twins.dense.get(self.twins.live(first))
        if dense is not None and next(tensors_in((rest, op.kwargs)), None) is None:
            self.twins.dense.put(result, op.func(dense, *rest, **op.kwargs))

    def _follow_curve(self, op: Operation, shape: CurveShape, result: Tensor) -> Tensor | None:
        """Extend a chain of entry-wise operations, and smooth it if it has saturated."""
        if not result.requires_grad or any(t.requires_grad for t in tensors_in(op.kwargs)):
            return None
        args = [
            self._curves.get(arg) or Curve(arg)
            if isinstance(arg, Tensor) and arg.requires_grad
            else arg
            for arg in op.args
        ]
        curves = [arg for arg in args if isinstance(arg, Curve)]
        if any(curve.root is not curves[0].root for curve in curves):
            return None
        curve = curves[0].then(shape, op.func, args, op.kwargs)
        if curve.root.shape != result.shape or curve.length > _LONGEST_CURVE:
            return None
        width = None
        if curve.may_saturate:
            width = op.site.width(curve.root, blocked=curve.is_saturated)
        if width is None:
            self._curves.put(result, curve)
            return None
        return self.twins.blend(op.site.key, "saturated", result, curve.smoothed(width))

    def _overwrite(self, op: Operation, tracked: bool) -> Any:
        """Run an in-place operation as its plain form and a copy, so that the same rules serve."""
        twins, target = self.twins, op.args[0]
        if not isinstance(target, Tensor):
            return op.func(*op.args, **op.kwargs)
        if op.name == "detach":
            return target
        if op.name in ("squeeze", "unsqueeze", "transpose", "t"):
            return self._reshape_in_place(op)
        before = self._snapshot(target)
        plain = _plain_form(op, before)
        value = self._run(plain, list(tensors_in((plain.args, plain.kwargs))))
        if not target.is_floating_point():
            twins.move(value, target)
            target.copy_(value)
        else:
            live = twins.live(target)
            if not live.requires_grad:
                live = live.detach()  # shares the values, but keeps a buffer out of the graph
            if live is not target:
                twins.put(target, live)
            if not tracked and target.requires_grad:
                self._sites.used(("no_grad", op.site.key[1]), "cut", value)
            live.copy_(value)
            self._curves.drop(live)
            if (curve := self._curves.get(value)) is not None:
                self._curves.put(live, curve)
        return None if op.name == "setitem" else target

    def _snapshot(self, target: Tensor) -> Tensor:
        live = self.twins.live(target)
        before = live.clone()
        if not target.is_floating_point():
            self.twins.move(target, before)
        if (curve := self._curves.get(live)) is not None:
            self._curves.put(before, curve)
        return before

    def _reshape_in_place(self, op: Operation) -> Tensor:
        twin = self.twins.get(op.args[0])
        shaped = twin.slots if isinstance(twin, choices.Choice) else twin
        if isinstance(shaped, Tensor):
            op.func(shaped, *op.args[1:], **op.kwargs)
        return op.func(*op.args, **op.kwargs)

    def _hide(self, result: Tensor, cut_here: Key | None) -> Tensor:
        """Return `result` detached, as the model expects, and keep the original in `twins`."""
        if not result.requires_grad:
            return result
        if cut_here is not None:
            self._sites.used(cut_here, "cut", result)
        return self.twins.hide(result)


def _hands_integers_to_a_library(op: Operation, inputs: list[Tensor]) -> bool:
    """Whether a library's own operator, such as a JPEG encoder, is called on integers."""
    if not op.args or inputs[0] is not op.args[0] or inputs[0].is_floating_point():
        return False
    packet = getattr(op.func, "overloadpacket", op.func)
    return not getattr(packet, "_qualified_op_name", "aten::").startswith(("aten::", "prim::"))


def _plain_form(op: Operation, target: Tensor) -> Operation:
    """Return `op` as a function that leaves its first argument alone."""

    def func(first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = first.clone()
        op.func(copy, *args, **kwargs)
        return copy

    return Operation((target, *op.args[1:]), op.kwargs, op.name, func, op.site, op.rule)
