"""Where the windows of a convolution or a pooling lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Windows:
    """Each field has one number for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def pad_to_total(self, axis: int, total: int, auto_pad: str) -> None:
        """Share the padding between the two ends. Only SAME_UPPER puts an odd one at the end."""
        if auto_pad == "SAME_UPPER":
            self.before[axis] = total // 2
        else:
            self.before[axis] = total - total // 2
        self.after[axis] = total - self.before[axis]


def windows_of(
    sides: Sequence[int],
    kernel_shape: Sequence[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    auto_pad: str = "NOTSET",
) -> Windows:
    rank = len(sides)
    pads = pads or [0] * 2 * rank
    ones = [1] * rank
    windows = Windows(
        list(kernel_shape), strides or ones, dilations or ones, pads[:rank], pads[rank:]
    )
    if auto_pad.startswith("SAME"):
        for axis, side in enumerate(sides):
            stride = windows.strides[axis]
            reach = (math.ceil(side / stride) - 1) * stride + windows.spans[axis]
            windows.pad_to_total(axis, max(reach - side, 0), auto_pad)
    return windows
