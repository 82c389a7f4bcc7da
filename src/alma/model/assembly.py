"""Make one callable module of a model, in whatever way it was built or captured."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.model.returns import first_tensor
from alma.model.served import Closed, Served

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# Lightning's base class has a forward that only says that there is none.
_PLACEHOLDERS = ("_forward_unimplemented", "LightningModule.forward")


class NotAModel(AlmaError):
    pass


class Pair(nn.Sequential):
    def forward(self, input: Tensor, **arguments: Any) -> Any:
        return _in_turn([self[0], self[1]], input, arguments)


class Methods(nn.Module):
    """Calls some methods of a model in turn, in place of its `forward`."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, input: Tensor, **arguments: Any) -> Any:
        return _in_turn(_stages(self), input, arguments)


def _in_turn(stages: list[Any], value: Any, arguments: Mapping[str, Any]) -> Any:
    for stage in stages:
        own = _parameters(stage) if arguments else {}
        # An encoder that returns (mean, log-variance), or a distribution, is decoded at its mean.
        given = value if isinstance(value, Tensor) else first_tensor(value)
        value = stage(given, **{k: v for k, v in arguments.items() if k in own or "**" in own})
    return value


def _stages(module: nn.Module) -> list[Any]:
    if isinstance(module, Methods):
        return [getattr(module.model, name) for name in module.names]
    return list(module) if isinstance(module, Pair) else [module]


def assemble(module: Any, encoder: Any, decoder: Any) -> tuple[nn.Module, str | None]:
    """Return the module to call, and a sentence for the report where that took a guess."""
    parts = [_as_module(part) for part in (module, encoder, decoder) if part is not None]
    if len(parts) == 2 and any(isinstance(part, Served) for part in parts):
        raise AlmaError(
            "Both halves must be PyTorch modules. Give others as one function: "
            "alma.Autoencoder(lambda x: decoder(encoder(x)))."
        )
    if len(parts) == 2 and decoder is not None:
        return Pair(OrderedDict(encoder=parts[0], decoder=parts[1])), None
    if len(parts) != 1 or module is None:
        raise AlmaError("Autoencoder needs one whole module, or both an encoder and a decoder.")
    (whole,) = parts
    if getattr(getattr(whole, "forward", None), "__qualname__", "") not in _PLACEHOLDERS:
        return whole, None
    said = "It has no forward, so it was audited as {}."
    if all(inspect.ismethod(getattr(whole, name, None)) for name in ("encode", "decode")):
        return Methods(whole, "encode", "decode"), said.format("decode(encode(x))")
    halves: list[Any] = [getattr(whole, name, None) for name in ("encoder", "decoder")]
    if isinstance(whole, nn.ModuleList) and len(whole) == 2:
        halves = list(whole)
    if all(isinstance(half, nn.Module) for half in halves):
        return assemble(None, *halves)[0], said.format("decoder(encoder(x))")
    raise AlmaError(
        f"{type(whole).__name__} has no forward. Name its halves, with "
        "alma.Autoencoder(encoder=..., decoder=...), or give the method that reconstructs."
    )


def _as_module(part: Any) -> nn.Module:
    if isinstance(part, torch.export.ExportedProgram):
        return part.module()
    if inspect.ismethod(part) and isinstance(part.__self__, nn.Module):
        return Methods(part.__self__, part.__name__)
    if callable(part) and not isinstance(part, nn.Module | type):
        return Closed(part)
    if not isinstance(part, nn.Module):
        raise NotAModel(
            f"The model is a {type(part).__name__}. Give a torch.nn.Module or a function; "
            "alma.load makes one from a path or a name."
        )
    return getattr(part, "_orig_mod", part)  # what torch.compile wraps


def is_parallel(module: nn.Module) -> bool:
    return isinstance(module, _PARALLEL)


def innermost(module: Any) -> Any:
    """Return the model inside any wrappers that only compile it or share out its batches."""
    while isinstance(module, nn.Module) and (is_parallel(module) or hasattr(module, "_orig_mod")):
        module = module.module if is_parallel(module) else module._orig_mod
    return module


def argument_names(module: nn.Module) -> dict[str, bool]:
    """Map what a model takes beside its input to whether it must be given. "**" is any name."""
    found: dict[str, bool] = {}
    for stage in _stages(module):
        found |= {k: v or found.get(k, False) for k, v in _parameters(stage).items()}
    return found


def _parameters(stage: Callable[..., Any]) -> dict[str, bool]:
    stage = innermost(stage)
    function = stage.forward if isinstance(stage, nn.Module) else stage
    if schema := getattr(function, "schema", None):  # TorchScript; the first two are self and x
        return {a.name: not a.has_default_value() for a in schema.arguments[2:]}
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return {"**": False}
    return {
        "**" if p.kind is p.VAR_KEYWORD else p.name: p.default is p.empty
        and p.kind is not p.VAR_KEYWORD
        for p in parameters
        if p.kind is not p.VAR_POSITIONAL
    }
