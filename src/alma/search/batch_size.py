"""Cut a job into batches, and make them smaller when memory runs out."""

import gc
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

from alma.data import Samples
from alma.errors import AlmaError, is_out_of_memory
from alma.model import Tracer
from alma.model.memory import in_parts

T = TypeVar("T")

_VALUES_ON_A_CPU = 2**17
"""Input values in a batch. A quarter of this is slower for each input, and more is no faster."""
_VALUES_ON_A_GPU = 2**21
"""Input values in a batch on a GPU, which small kernels would leave idle. This is not measured."""
_MOST_ROWS = 2**14
"""The largest batch. Without a cap, a table with few columns would run as one huge batch, with no
progress shown and nothing saved until its end."""
_MOST_FOR_WEIGHTS = 512
"""A model with large weights gets larger batches, to spread the cost of reading them from memory.
Beyond this many rows, that gains nothing more."""
_COPIES = 4
"""The most copies of an input's activations that a search holds at once: the clean and the attacked
ones, their difference, and the gradient."""
_PARTS = (1, 4, 16)
"""Into how many parts a pass's activations may be split to save memory. With k parts a step takes
about k / 2 more forward passes, so more would be too slow to use."""


@dataclass
class BatchSize:
    size: int
    parts: int = 1
    """Above 1, not even one input fits, and its activations are recomputed. See `in_parts`."""

    @classmethod
    def suited_to(cls, tracer: Tracer, samples: Samples, size: int | None = None) -> "BatchSize":
        """Take the user's size, or the fastest that fits.

        No timing and no free memory is read, so on one machine a seed always gives one result.
        """
        device, values = tracer.device, samples.values_each
        layers, weights = _sizes(tracer, samples)
        fast = (_VALUES_ON_A_CPU if device.type == "cpu" else _VALUES_ON_A_GPU) / values
        fast = min(max(fast, min(weights / layers, _MOST_FOR_WEIGHTS), 2), _MOST_ROWS)
        half_full = _inputs_that_fit(tracer, samples) / 2
        size = size or (1 if tracer.depends_on_batch else None)  # so that a figure can be replayed
        size = size or int(max(1, min(2 ** round(math.log2(fast)), half_full)))
        return cls(size, cls.whole(tracer, samples, 1).parts)

    @classmethod
    def whole(cls, tracer: Tracer, samples: Samples, inputs: int) -> "BatchSize":
        """For work that holds so many inputs, and cannot be cut into batches."""
        # Linux kills a process that takes too much, and raises nothing that could be caught.
        too_large = tracer.device.type == "cpu" and _inputs_that_fit(tracer, samples) < inputs
        return cls(1, _PARTS[too_large])

    def retrying(self, work: Callable[[], T]) -> T:
        """Run `work`, which reads `size`. Halve that until it fits, and then work in parts."""
        while True:
            try:
                with in_parts(self.parts):
                    return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if (self.size, self.parts) == (1, _PARTS[-1]):
                    raise AlmaError(
                        "The device ran out of memory on a single image, even with its activations "
                        "recomputed. Use smaller images (--size), or another device (--device)."
                    ) from error
            if self.size > 1:
                self.size //= 2
            else:
                self.parts = _PARTS[_PARTS.index(self.parts) + 1]
            gc.collect()  # the traceback held the failed pass's tensors
            torch.cuda.empty_cache()

    def over(self, indices: Sequence[int], work: Callable[[list[int]], T]) -> Iterator[T]:
        """Yield `work(batch)` for consecutive batches of `indices`."""
        done = 0

        def next_batch() -> tuple[T, int]:
            batch = list(indices[done : done + self.size])
            return work(batch), len(batch)

        while done < len(indices):
            result, taken = self.retrying(next_batch)
            done += taken
            yield result


def _sizes(tracer: Tracer, samples: Samples) -> tuple[int, int]:
    """Count the values of one input's layers, and of the weights."""
    weights = sum(parameter.numel() for parameter in tracer.model.module.parameters())
    return max(tracer.layout.values, samples.values_each), weights


def _inputs_that_fit(tracer: Tracer, samples: Samples) -> float:
    layers, weights = _sizes(tracer, samples)
    return (_memory_of(tracer.device) / torch.float32.itemsize - weights) / (_COPIES * layers)


@cache
def _memory_of(device: torch.device) -> float:
    """Return the bytes that the device has, or a container's share of them."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [math.inf]
    with suppress(AttributeError):  # Windows, where running out does raise an error
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):  # no such limit, or "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
