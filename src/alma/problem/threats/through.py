"""What an input passes through on its way to the model: real values, with a stand-in's gradient."""

import io
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from alma.errors import AlmaError, tolerating

Step = Callable[[Tensor], Tensor]

_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
"""JFIF's colour transform."""


def passage(through: Any) -> Step | None:
    """Return one function for a step, a list of them, or names with commas between them."""
    if through is None:
        return None
    parts = through.split(",") if isinstance(through, str) else through
    steps = [_step(part) for part in (parts if isinstance(parts, list | tuple) else [parts])]
    return lambda images: reduce(lambda passed, step: step(passed), steps, images)


def _step(given: Any) -> Step:
    if callable(given):
        return partial(_own, given)
    name, _, text = str(given).strip().lower().partition(":")
    with tolerating(ValueError):
        if name in ("jpeg", "jpg") and 1 <= int(text or 75) <= 100:
            return partial(_jpeg, int(text or 75))
        if name == "resize" and 0 < float(text) <= 4:
            return partial(_resized, float(text))
    raise AlmaError(
        f"through is {given!r}. Give jpeg:QUALITY (1 to 100), resize:FACTOR (up to 4) or a "
        "function, or several with commas between them."
    )


def _with_gradient_of(smooth: Tensor, exact: Tensor) -> Tensor:
    return exact + (smooth - smooth.detach())


def _require_pictures(images: Tensor, name: str) -> None:
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise AlmaError(f"through={name} needs grey or colour pictures. Give a function instead.")


def _jpeg(quality: int, images: Tensor) -> Tensor:
    """Save each picture with Pillow's defaults, and read it back."""
    _require_pictures(images, "jpeg")
    levels, decoded = (images.detach().float() * 255).round().clamp(0, 255).byte().cpu(), []
    for pixels in levels.permute(0, 2, 3, 1).numpy():
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze(2) if len(pixels[0, 0]) == 1 else pixels).save(
            file, "JPEG", quality=quality
        )
        decoded.append(np.asarray(Image.open(file)).reshape(pixels.shape))
    exact = torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).to(images) / 255
    return _with_gradient_of(_coarse_colour(images), exact) if images.requires_grad else exact


def _coarse_colour(images: Tensor) -> Tensor:
    """Return the linear part of JPEG: colour is kept at half the resolution."""
    if images.shape[1] == 1:
        return images
    forward = torch.tensor(_TO_YCBCR)
    colour = torch.einsum("kc,nchw->nkhw", forward[1:].to(images), images)
    halved = avg_pool2d(colour, 2, ceil_mode=True)
    kept = interpolate(halved, scale_factor=2, mode="bilinear")
    lost = colour - kept[..., : images.shape[2], : images.shape[3]]
    return images - torch.einsum("ck,nkhw->nchw", forward.inverse()[:, 1:].to(images), lost)


def _resized(factor: float, images: Tensor) -> Tensor:
    """Resize by `factor` and back, since the model and the scores need the input's size."""
    _require_pictures(images, "resize")
    size = images.shape[2:]
    between = [max(1, round(side * factor)) for side in size]
    with torch.autocast(images.device.type, enabled=False):
        smaller = interpolate(images, between, mode="bilinear", antialias=True)
        return interpolate(smaller, size, mode="bilinear", antialias=True)


def _own(function: Step, images: Tensor) -> Tensor:
    """Use the function's own gradient if it has one that is not zero, and else the identity's."""
    exact = function(images.detach().clone())
    if not hasattr(exact, "shape") or tuple(exact.shape) != images.shape:
        raise AlmaError(
            f"The function given as through turned a batch of shape {tuple(images.shape)} into "
            f"{getattr(exact, 'shape', type(exact).__name__)}. Return a tensor of the same shape."
        )
    exact = torch.as_tensor(exact).detach().to(images)
    return (
        _with_gradient_of(_Pulled.apply(images, function), exact) if images.requires_grad else exact
    )


class _Pulled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, function: Step) -> Tensor:
        ctx.images, ctx.function = images.detach(), function
        return images.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # NumPy and Pillow refuse a tensor that requires a gradient.
        with tolerating(RuntimeError, TypeError), torch.enable_grad():
            images = ctx.images.clone().requires_grad_()
            (own,) = torch.autograd.grad(ctx.function(images.clone()), images, gradient)
            flows = own.flatten(1).any(1).reshape(-1, *[1] * (own.ndim - 1))
            return torch.where(flows, own, gradient), None
        return gradient, None
