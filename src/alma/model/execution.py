"""Choose a memory layout and a precision for the search. Scores never use either."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d


@dataclass(frozen=True)
class Execution:
    channels_last: bool = False
    bfloat16: bool = False

    def arrange(self, images: Tensor) -> Tensor:
        return (
            images.contiguous(memory_format=torch.channels_last) if self.channels_last else images
        )

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        """Lay the model's kernels out to match, until the search ends."""
        with ExitStack() as undo:
            for parameter in model.parameters() if self.channels_last else ():
                if parameter.ndim == 4:
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = self.arrange(parameter.data)
            yield


@cache
def keep_freed_memory() -> None:
    """Let a step reuse the last step's memory, where it would fault every page in anew.

    glibc keeps twice the largest block under 32 MiB that it has seen freed: see mallopt(3).
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


# A CPU is timed on a reference convolution, not on the user's model, and the margins are wide.
# A choice that flipped with timing noise would make one seed give two results.


def gains_from_channels_last(device: torch.device) -> bool:
    if device.type != "cpu":  # tensor cores want it, and those are the GPUs that have bfloat16
        return gains_from_bfloat16(device)
    return _seconds(device, torch.float32, True) < 1.5 * _seconds(device, torch.float32, False)


def gains_from_bfloat16(device: torch.device) -> bool:
    if device.type != "cpu":  # a small kernel on an accelerator times only its launch
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return _seconds(device, torch.bfloat16, True) < 0.9 * _seconds(device, torch.float32, True)


@cache
def _seconds(device: torch.device, dtype: torch.dtype, channels_last: bool) -> float:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images, kernel = (
        torch.ones(shape, device=device, dtype=dtype).contiguous(memory_format=layout)
        for shape in ((2, 64, 16, 16), (64, 64, 3, 3))
    )
    times = []
    for _ in range(9):
        start = time.perf_counter()
        conv2d(images, kernel, padding=1)[0, 0, 0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)
