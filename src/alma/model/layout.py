"""Find a model's layers and latent by watching it run."""

import itertools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from alma.errors import AlmaError
from alma.model.returns import first_tensor

_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


@dataclass(frozen=True)
class Tap:
    """One call of one module. A module's second call is named `name#2`."""

    name: str
    module: nn.Module
    call: int
    batch_axis: int
    rank: int
    overwritten: bool
    """Whether a later operation changes this output in place."""
    one_row_each: bool = False

    def rows(self, output: Tensor, count: int) -> Tensor:
        """Arrange a call's output with one row per image."""
        if self.batch_axis and output.ndim == self.rank:
            output = output.movedim(self.batch_axis, 0)
        if self.one_row_each and (count, output.shape[:1], output.ndim) == (1, (2,), self.rank):
            return output[:1]  # the input was given twice, to a model that needs several
        return output if output.shape[:1] == (count,) else output.reshape(count, -1)


@dataclass(frozen=True)
class Layout:
    layers: tuple[Tap, ...]
    latents: tuple[Tap, ...]
    encoder_depth: int
    """How many of `layers` have run when the last latent is ready."""
    values: int = 0
    """How many values the innermost modules return for one input."""


@dataclass
class ModuleCall:
    """What a probing pass saw of one module call. It keeps no activation, for memory's sake."""

    name: str
    module: nn.Module
    number: int
    input_size: int
    input_serial: int
    """Equal for calls that read the very same tensor."""
    innermost: bool = True
    shape: torch.Size = field(default_factory=torch.Size)
    overwritten: bool = True

    def watch(self, output: Tensor) -> Callable[[], object]:
        """Set `overwritten` when `output` is freed, or when the returned function is called."""
        self.shape = output.shape
        if output.is_inference():  # such a tensor counts no changes
            return lambda: None
        alias, version = output.detach(), output._version
        return weakref.finalize(
            output, lambda: setattr(self, "overwritten", alias._version != version)
        )


class EncoderFinished(BaseException):
    """Ends a pass at the last latent. Not an Exception, so that the model cannot swallow it."""


def hookable(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        # Scripted modules refuse hooks, and parametrisations compute weights, not activations.
        if not isinstance(module, torch.jit.ScriptModule) and "parametrizations" not in name:
            yield name, module


@contextmanager
def watching(model: nn.Module, stop_after: str | None) -> Iterator[list[ModuleCall]]:
    """Record every module call that returns a tensor, in the order in which they finish."""
    finished: list[ModuleCall] = []
    running: list[ModuleCall] = []
    counts: Counter[str] = Counter()
    serials, counter, hooks = WeakIdKeyDictionary(), itertools.count(), ExitStack()

    def enter(name: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any) -> None:
            counts[name] += 1
            if running:
                running[-1].innermost = False
            label = (name or "model") + (f"#{counts[name]}" if counts[name] > 1 else "")
            given = first_tensor(args)
            size, serial = (
                (0, -1)
                if given is None
                else (given.numel(), serials.setdefault(given, next(counter)))
            )
            running.append(ModuleCall(label, module, counts[name], size, serial))

        return hook

    def leave(module: nn.Module, args: Any, returned: Any) -> None:
        call, output = running.pop(), first_tensor(returned)
        if output is not None:
            hooks.callback(call.watch(output))
            finished.append(call)
        if call.name == stop_after:
            raise EncoderFinished

    with hooks:
        for name, module in hookable(model):
            hooks.callback(module.register_forward_pre_hook(enter(name)).remove)
            hooks.callback(module.register_forward_hook(leave).remove)
        yield finished


def find_layout(
    calls: list[ModuleCall],
    with_one_more_row: list[ModuleCall],
    at_full_size: list[ModuleCall],
    layer_names: Sequence[str] | None,
    latent_names: Sequence[str] | None,
) -> Layout:
    """Choose the taps from two passes, of two inputs and of three.

    If those were of crops, `at_full_size` is a pass of one whole input, and gives the sizes.
    """
    larger = {call.name: call.shape for call in with_one_more_row}
    taps = {}
    # A module that is called more often for more inputs sees only some of them in each call.
    counts, more = (Counter(call.module for call in each) for each in (calls, with_one_more_row))
    for call in calls:
        shape = call.shape
        grown = [i for i, size in enumerate(larger.get(call.name, ())) if shape[i:][:1] != (size,)]
        # One that does not grow is a constant, such as a position embedding.
        if grown and counts[call.module] == more[call.module]:
            single = larger[call.name][grown[0]] == 3 and shape[grown[0] :][:1] == (2,)
            taps[call.name] = Tap(
                call.name, call.module, call.number, grown[0], len(shape), call.overwritten, single
            )
    calls = [call for call in at_full_size or calls if call.name in taps]
    innermost = [call for call in calls if call.innermost]
    layers = _named(calls, layer_names, "layers") if layer_names else innermost
    latents = _named(calls, latent_names, "latent") if latent_names else _guess_latent(calls)
    order = {call.name: position for position, call in enumerate(calls)}
    depth = sum(order[call.name] <= order[latents[-1].name] for call in layers) if latents else 0
    return Layout(
        tuple(taps[call.name] for call in layers),
        tuple(taps[call.name] for call in latents),
        depth,
        sum(call.shape.numel() for call in innermost) // (1 if at_full_size else 2),
    )


def _named(calls: list[ModuleCall], names: Sequence[str], hint: str) -> list[ModuleCall]:
    found = [call for call in calls if {call.name, call.name.partition("#")[0]} & set(names)]
    for name in names:
        if not any(name in (call.name, call.name.partition("#")[0]) for call in found):
            raise AlmaError(
                f"{hint} names {name!r}, but the model never calls that module for a batch of "
                "floating-point values. Name one that its forward calls."
            )
    return found


def _guess_latent(calls: list[ModuleCall]) -> list[ModuleCall]:
    """Return the call whose output is all that the decoder reads."""
    bare = {call.name: _WRAPPERS.sub("", call.name) for call in calls}
    by_name = {bare[call.name]: call for call in calls}
    layers = [call for call in calls if call.innermost]
    between = [c for c in layers if bare[c.name].split(".")[0] not in ("encoder", "decoder")]
    if "encoder" in by_name and "decoder" in by_name and not between:
        return [by_name["encoder"]]
    weighted = [
        i for i, call in enumerate(layers) if next(call.module.parameters(), None) is not None
    ]
    candidates = layers[: weighted[-1]] if weighted and weighted[-1] else layers
    on_main_path = [call for i, call in enumerate(candidates) if not _is_bypassed(layers[i:])]
    if not on_main_path:
        return layers[:1]
    narrowest = min(on_main_path, key=lambda call: call.shape.numel())
    # Of two heads on one input, the first is by convention the mean and the second the variance.
    heads = (
        call
        for call in layers
        if call.input_serial == narrowest.input_serial and call.shape == narrowest.shape
    )
    return [next(heads)]


def _is_bypassed(following: list[ModuleCall]) -> bool:
    """Tell a side branch, such as a channel gate, by the wider signal that rejoins after it."""
    widest = following[0].shape.numel()
    for call in following[1:]:
        # Upsampling between two modules accounts for a factor of 4.
        if call.input_size > 4 * widest:
            return True
        widest = max(widest, call.shape.numel())
    return False
