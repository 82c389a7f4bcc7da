"""Convolutions, plain and transposed, with any padding."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from alma.deployed.onnx.operators import activations
from alma.deployed.onnx.operators.shapes import padded
from alma.deployed.onnx.operators.windows import windows_of

_PLAIN = {3: functional.conv1d, 4: functional.conv2d, 5: functional.conv3d}
_TRANSPOSED = {
    3: functional.conv_transpose1d,
    4: functional.conv_transpose2d,
    5: functional.conv_transpose3d,
}


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    **placing: Any,
) -> Tensor:
    windows = windows_of(x.shape[2:], weight.shape[2:], **placing)
    padding = windows.before
    if windows.before != windows.after:
        x = padded(x, windows.before, windows.after)
        padding = [0] * len(padding)
    return _PLAIN[x.ndim](x, weight, bias, windows.strides, padding, windows.dilations, group)


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **placing: Any,
) -> Tensor:
    """Compute all that the kernel reaches, and then crop or extend that."""
    rank = x.ndim - 2
    windows = windows_of(x.shape[2:], weight.shape[2:], **placing)
    whole = _TRANSPOSED[x.ndim](x, weight, None, windows.strides, 0, 0, group, windows.dilations)
    extra = output_padding or [0] * rank
    for axis in range(rank):
        length = whole.shape[2 + axis] + extra[axis]
        if output_shape:
            total = length - output_shape[axis - rank]
            windows.pad_to_total(axis, max(total, 0), auto_pad)
            windows.after[axis] += min(total, 0)
        elif auto_pad.startswith("SAME"):
            total = length - x.shape[2 + axis] * windows.strides[axis]
            windows.pad_to_total(axis, max(total, 0), auto_pad)
    before = [-width for width in windows.before]
    after = [more - width for more, width in zip(extra, windows.after, strict=True)]
    output = padded(whole, before, after)
    if bias is None:
        return output
    return output + bias.reshape(-1, *[1] * rank)


def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    **attributes: Any,
) -> Tensor:
    output = conv(x, weight, bias, **attributes)
    if addend is not None:
        output = output + addend
    settings = activation_params or []
    if activation == "Clip":
        return output.clamp(*settings)
    if activation:
        return activations.OPERATORS[activation](output, *settings)
    return output


OPERATORS: dict[str, Callable[..., Any]] = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "com.microsoft.FusedConv": fused_conv,
}
