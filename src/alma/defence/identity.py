"""Describe a model well enough to find it again, on any device, and to refuse any other."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from alma.model import Autoencoder, traced
from alma.model.fingerprints import behaviour_of, weights_digest
from alma.model.noise import is_draw
from alma.results.plain import to_plain
from alma.rows import generator_for
from alma.store.run_store import behaves_alike

_PLAIN_DRAWS = frozenset({"randn", "randn_like", "normal_", "rand", "rand_like", "uniform_"})


class _FixedDraws(TorchFunctionMode):
    """One seed gives other numbers on another device, so every draw is made one half."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.fill_(0.5) if is_draw(getattr(func, "__name__", ""), kwargs or {}) else result


def identify(model: Autoencoder, shape: Sequence[int], pictures: bool) -> dict[str, Any]:
    image = _test_input(shape)
    with traced(model, image) as tracer:
        with _FixedDraws() if tracer.random else nullcontext():
            outputs = behaviour_of(tracer, image) if set(tracer.draws) <= _PLAIN_DRAWS else []
        latent = [tap.name for tap in tracer.layout.latents]
    storable = {k: v for k, v in vars(model.hints).items() if k != "surrogates" and not callable(v)}
    return {
        "source": model.about.source,
        "weights": weights_digest(model.module.state_dict()),
        "behaviour": [] if tracer.random else outputs,
        "with_fixed_draws": outputs if tracer.random else None,
        "hints": storable,
        "warnings": list(model.about.warnings),
        "latent": latent,
        "input_shape": list(shape),
        "picture_shape": list(shape) if pictures else None,
    }


def behaves_as_stored(model: Autoencoder, identity: dict[str, Any]) -> bool:
    # Older folders hold a sampling model's outputs for one device's draws. Those go unchecked.
    found = to_plain(identify(model, identity["input_shape"], False))
    keys = ("behaviour", "with_fixed_draws")
    stored = "with_fixed_draws" in identity
    if stored and len({side["with_fixed_draws"] is None for side in (identity, found)}) > 1:
        return False
    return all(behaves_alike(identity.get(key) or (), found[key] or ()) for key in keys)


def _test_input(shape: Sequence[int]) -> Tensor:
    image = torch.rand((1, *shape), generator=generator_for("identity"))
    if len(shape) == 3:  # large blocks, since a model for pictures makes mere grey of fine noise
        return nn.functional.interpolate(image[..., :4, :4], tuple(shape[1:]))
    return image
