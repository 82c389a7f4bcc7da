"""Tell a model's encoder from its decoder and its codebook, by watching which weights are read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from alma.errors import AlmaError
from alma.model import Tracer
from alma.model.nested import tensors_in
from alma.model.tracer import tapping

_LOOK_UPS = frozenset({"embedding", "__getitem__", "index_select", "gather", "cdist"})


class _Reads(TorchFunctionMode):
    """Notes the tensors that are read before and after the first latent, and the tables."""

    def __init__(self) -> None:
        super().__init__()
        self.before, self.after, self.tables = set[int](), set[int](), set[int]()
        self._now = self.before

    def reach_latent(self, *_: object) -> None:
        self._now = self.after

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if next(tensors_in(result), None) is not None:  # asking for a dtype is no use of a weight
            read = {id(tensor) for tensor in tensors_in((args, kwargs))}
            self._now |= read
            self.tables |= read if getattr(func, "__name__", "") in _LOOK_UPS else set()
        return result


def weights_of(part: str, tracer: Tracer, sample: Tensor) -> list[nn.Parameter]:
    """Return the weights that belong to `part` alone. Only "all" has shared ones and codebooks."""
    module = tracer.model.module
    # The tables that CompressAI's coder has built from an entropy model would no longer match it.
    coders = (m for m in module.modules() if hasattr(m, "_quantized_cdf"))
    fixed = {id(weight) for coder in coders for weight in coder.parameters()}
    weights = [w for w in module.parameters() if w.is_floating_point() and id(w) not in fixed]
    if not weights:
        raise AlmaError("The model has no floating-point weights to tune. Give its float version.")
    if tracer.encoder_only and part != "encoder":
        raise AlmaError("This model is attacked through its encoder alone. Use --train encoder.")
    if part == "all":
        return weights
    reads = _Reads()
    if tracer.layout.latents:
        with tapping(tracer.layout.latents, reads.reach_latent), torch.no_grad():
            tracer.trace(sample, replace(tracer.searched, latents=True), range(len(sample)), reads)
    own = reads.before - reads.after if part == "encoder" else reads.after - reads.before
    own -= reads.tables | {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding)}
    if not (chosen := [weight for weight in weights if id(weight) in own]):
        raise AlmaError(
            f"No weights belong to the {part} alone: they are tied, or the model is scripted, or "
            "its latent was guessed wrongly. Name the latent (--latent), or use --train all."
        )
    return chosen
