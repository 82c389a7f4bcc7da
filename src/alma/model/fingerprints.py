"""Tell whether a model is the one that some stored work was made with."""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alma.model import Autoencoder, Tracer
from alma.model.noise import is_draw
from alma.rows import generator_for

_NOT_THE_USERS = {"torch", "alma", *sys.stdlib_module_names}
_PLAIN_DRAWS = frozenset({"randn", "randn_like", "normal_", "rand", "rand_like", "uniform_"})
_LATER_HINTS = ("form", "multiple", "batch", "row", "forecast", "returns_score")


def weights_digest(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, tensor in state.items():
        if (
            isinstance(tensor, Tensor)
            and not torch.nn.parameter.is_lazy(tensor)
            and tensor.layout == torch.strided
            and not tensor.is_quantized
        ):
            values = tensor.detach().cpu().reshape(-1).contiguous()
            digest.update(repr((name, tuple(tensor.shape))).encode())
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def digest_of(model: Autoencoder) -> str:
    """Hash the weights and the user's hints."""
    hints = vars(model.hints) | {"surrogates": sorted(model.hints.surrogates)}
    plain = {name: "function" if callable(hint) else hint for name, hint in hints.items()}
    plain = {name: hint for name, hint in plain.items() if hint or name not in _LATER_HINTS}
    if model.arguments:
        plain["arguments"] = {name: plain_form(v) for name, v in sorted(model.arguments.items())}
    return hashlib.sha256(
        repr((plain, weights_digest(model.module.state_dict()))).encode()
    ).hexdigest()


def plain_form(value: Any) -> Any:
    """Return a setting as JSON that changes when the setting does."""
    if isinstance(value, Tensor):
        return weights_digest({"": value})
    if isinstance(value, np.ndarray | np.generic | range):
        return plain_form(np.asarray(value).tolist())
    if isinstance(value, dict | set | frozenset):
        members = value.items() if isinstance(value, dict) else value
        return sorted(map(plain_form, members), key=repr)
    if isinstance(value, tuple | list):
        return [plain_form(member) for member in value]
    if is_dataclass(value) and not isinstance(value, type):
        return [plain_form(getattr(value, field.name)) for field in fields(value) if field.compare]
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)


def code_digest(model: Autoencoder, *others: object) -> str:
    """Hash the source of the model's classes and functions, and the user's files that they import.

    Comments and layout do not count. PyTorch's and alma's own code is left to the re-scoring.
    """
    left = [p for o in (*model.modules(), model.hints, *others) for p in (o, *vars(o).values())]
    sources = {path for path in model.about.files if path.suffix == ".py"}
    libraries, seen = {sysconfig.get_path(p) for p in ("stdlib", "purelib", "platlib")}, set()
    while left:
        part = left.pop()
        name = part.__name__ if inspect.ismodule(part) else getattr(part, "__module__", "")
        if name in seen or str(name).partition(".")[0] in _NOT_THE_USERS:
            continue
        seen.add(name)
        if (path := Path(getattr(sys.modules.get(name), "__file__", None) or "")).suffix == ".py":
            sources.add(path)
            if not any(map(path.is_relative_to, libraries)):
                left += vars(sys.modules[name]).values()
    texts = {ast.unparse(ast.parse(path.read_bytes())) for path in sources if path.is_file()}
    return hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()


def rounding_of(model: Autoencoder) -> float:
    """Return the relative change in a figure that another device or batch size may cause.

    That allows for losing half the digits of the model's dtype.
    """
    dtype = model.placement()[1] or torch.float32
    return max(1e-3, 2 * torch.finfo(dtype).eps ** 0.5)


class _FixedDraws(TorchFunctionMode):
    """Replaces every random number by 0.5, since one seed gives other numbers on another device."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.fill_(0.5) if is_draw(getattr(func, "__name__", ""), kwargs or {}) else result


def behaviour_of(tracer: Tracer, image: Tensor) -> dict[str, list[float] | None]:
    """Return a few numbers, alike on any device, that change when the output for `image` does."""
    if not tracer.random:
        return {"behaviour": _projections(tracer, image), "with_fixed_draws": None}
    if not set(tracer.draws) <= _PLAIN_DRAWS:
        return {"behaviour": [], "with_fixed_draws": []}
    with _FixedDraws():
        return {"behaviour": [], "with_fixed_draws": _projections(tracer, image)}


def _projections(tracer: Tracer, image: Tensor) -> list[float]:
    if not tracer.repeatable:
        return []
    output = tracer.reconstruct(image.to(tracer.device), [0]).flatten().cpu().double()
    draws = generator_for("behaviour")
    directions = (torch.randn(len(output), generator=draws).double() for _ in range(8))
    return [float(output @ direction / direction.norm()) for direction in directions]
