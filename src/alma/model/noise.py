"""Make a model's random draws repeatable, and tie them to the image instead of its batch."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alma.model.restore import seed_torch
from alma.rows import derive_seed

_FROM_SHAPE = {"randn": torch.randn_like, "rand": torch.rand_like}
_FROM_TENSORS = frozenset(
    """randn_like rand_like randint_like normal normal_ uniform_ exponential_ bernoulli bernoulli_
    multinomial poisson gumbel_softmax dropout dropout1d dropout2d dropout3d alpha_dropout
    feature_alpha_dropout random_ cauchy_ log_normal_ geometric_""".split()  # noqa: SIM905
)
_WHOLE_BATCH = frozenset({"randint", "randperm"})
RANDOM_OPERATIONS = frozenset(_FROM_SHAPE) | _FROM_TENSORS | _WHOLE_BATCH


def is_draw(name: str, kwargs: dict[str, Any]) -> bool:
    return name in RANDOM_OPERATIONS and kwargs.get("training", True) and kwargs.get("p") != 0


class SeededNoise(TorchFunctionMode):
    """Draw each row's noise from that row's seed. Use it inside `private_randomness`.

    Draws that do not split into rows follow the first row's seed: a clean and an attacked pass
    still share them.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        super().__init__()
        self._seeds, self._device = seeds, device
        self.draws: list[str] = []
        seed_torch(seeds[0], device)
        random.seed(seeds[0])
        np.random.seed(seeds[0] % 2**32)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not is_draw(name, kwargs):
            return func(*args, **kwargs)
        self.draws.append(name)
        # A generator of the model's own would give the two passes different noise.
        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        if name in _FROM_SHAPE and "out" not in kwargs:
            func, args, kwargs = _FROM_SHAPE[name], (func(*args, **kwargs),), {}
        sizes = [len(arg) for arg in args if isinstance(arg, Tensor) and arg.ndim > 0]
        one_distribution = name == "multinomial" and args and args[0].ndim == 1
        if not sizes or not sizes[0] or sizes[0] % len(self._seeds) or one_distribution:
            return func(*args, **kwargs)
        drawn = self._by_rows(func, args, kwargs, sizes[0])
        return args[0] if name.endswith("_") or kwargs.get("inplace") else drawn

    def _by_rows(self, func: Callable[..., Any], args: Any, kwargs: Any, size: int) -> Tensor:
        each, parts = size // len(self._seeds), []
        for row, seed in enumerate(self._seeds):
            seed_torch(derive_seed(seed, len(self.draws)), self._device)
            own = [
                arg[row * each : (row + 1) * each]
                if isinstance(arg, Tensor) and arg.shape[:1] == (size,)
                else arg
                for arg in args
            ]
            if func.__name__.endswith("_like"):  # draws fill memory in order, so fix the layout
                own[0] = own[0].contiguous()
            parts.append(func(*own, **kwargs))
        return torch.cat(parts)
