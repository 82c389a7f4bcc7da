"""Cut a job into batches, and make them smaller when memory runs out."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from alma.errors import AlmaError, is_out_of_memory

T = TypeVar("T")


@dataclass
class BatchSize:
    size: int

    @classmethod
    def suited_to(cls, shape: Sequence[int], device: torch.device, size: int | None) -> "BatchSize":
        """Take the user's size, or one that gives every batch about as many input values."""
        values = 2**17 if device.type == "cpu" else 2**20
        fitting = 2 ** round(math.log2(values / math.prod(shape)))
        return cls(size or int(min(max(fitting, 2), 4096)))

    def retrying(self, work: Callable[[], T]) -> T:
        """Run `work`, which reads `size`, and halve that until it fits in memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.size == 1:
                    raise AlmaError(
                        "The device ran out of memory on a single image. Use smaller images "
                        "(--size), or another device (--device)."
                    ) from error
            self.size //= 2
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
