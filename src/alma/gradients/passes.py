"""One forward pass with repairs, the user's own surrogates included."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.gradients import places
from alma.gradients.repair import Repair, Watcher
from alma.gradients.script import interpreting
from alma.gradients.sites import Sites
from alma.model import Trace, Tracer, Wanted
from alma.model.nested import map_tensors


def repaired_trace(
    tracer: Tracer,
    images: Tensor,
    wanted: Wanted,
    seeds: Sequence[int],
    sites: Sites,
    watcher: Watcher | None = None,
) -> Trace:
    def hides() -> None:
        sites.hides(("TorchScript", places.here()))

    repair = Repair(sites, watcher)
    with ExitStack() as hooks:
        hooks.enter_context(interpreting(tracer.model.module, hides))
        for name, surrogate in tracer.model.hints.surrogates.items():
            module = tracer.model.module.get_submodule(name)
            hooks.enter_context(_standing_in(module, name, surrogate, repair, sites))
        return tracer.trace(images, wanted, seeds, repair).map(repair.twins.live)


@contextmanager
def _standing_in(
    module: nn.Module, name: str, surrogate: Callable[..., Tensor], repair: Repair, sites: Sites
) -> Iterator[None]:
    inputs: list[Any] = []

    def before(module: nn.Module, args: Any) -> Any:
        repair.paused += 1
        inputs.append(map_tensors(repair.twins.live, args))
        return map_tensors(lambda tensor: tensor.detach().clone(), args)

    def after(module: nn.Module, args: Any, exact: Any) -> Tensor:
        with torch.enable_grad():
            soft = surrogate(*inputs.pop())
            if not (isinstance(exact, Tensor) and getattr(soft, "shape", None) == exact.shape):
                raise AlmaError(
                    f"The surrogate for {name!r} must return one tensor of the same shape as that "
                    "module does. Name a module that returns a tensor, and match its shape."
                )
            joined = exact + (soft - soft.detach())
            sites.used(("your surrogate", id(module)), "cut", joined)
            hidden = repair.twins.hide(joined)
        repair.paused -= 1
        return hidden

    with (
        module.register_forward_pre_hook(before),
        module.register_forward_hook(after, prepend=True),
    ):
        yield
