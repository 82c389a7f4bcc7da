"""Make the `forward` of an autoregressive codec round as its `compress` does.

In `forward`, CompressAI's mbt2018 and its heirs decode round(y). Deployed, they decode
round(y − μ) + μ, where each mean μ depends on the values decoded before it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from alma.loading.adapters.classes import library_class

_AUTOREGRESSIVE = ("JointAutoregressiveHierarchicalPriors", "RasterScanLatentCodec")


@contextmanager
def rounding_as_deployed(codec: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in codec.modules():
            if library_class(module, "compressai", _AUTOREGRESSIVE):
                _centre_rounding(module, undo)
        yield


def _centre_rounding(owner: Any, undo: ExitStack) -> None:
    entropy_model = owner.gaussian_conditional
    priors: list[Tensor] = []
    quantize = entropy_model.quantize

    def centred(inputs: Tensor, mode: str, means: Tensor | None = None) -> Tensor:
        if means is None and mode == "dequantize" and priors:
            # The scan only finds the means. The rounding that is repaired is the model's own.
            with torch.no_grad(), torch._C.DisableTorchFunction():
                means = _decoded_means(owner, inputs.detach(), priors.pop().detach())
        return quantize(inputs, mode, means)

    if hasattr(owner, "h_s"):
        hook = owner.h_s.register_forward_hook(lambda _, args, prior: priors.append(prior))
    else:
        hook = owner.register_forward_pre_hook(lambda _, args: priors.append(args[1]))
    undo.enter_context(hook)
    undo.callback(vars(entropy_model).pop, "quantize")
    vars(entropy_model)["quantize"] = centred


def _decoded_means(owner: Any, latent: Tensor, prior: Tensor) -> Tensor:
    """Decode a diagonal at a time: no position on one lies in the context of another."""
    context, (height, width) = owner.context_prediction, latent.shape[2:]
    weight, side = context.weight * context.mask, context.kernel_size[0]
    margin, means = side // 2, torch.zeros_like(latent)
    decoded = pad(torch.zeros_like(latent), [margin] * 4)
    windows = decoded.unfold(2, side, 1).unfold(3, side, 1)
    every_row = torch.arange(height)
    for step in range(width + (margin + 1) * (height - 1)):
        every_column = step - (margin + 1) * every_row
        inside = (every_column >= 0) & (every_column < width)
        rows, columns = every_row[inside], every_column[inside]
        if not len(rows):
            continue
        seen = conv2d(windows[:, :, rows, columns].flatten(2, 3), weight, context.bias, side)
        both = torch.cat((prior[:, :, rows, columns, None], seen), 1)
        mean = owner.entropy_parameters(both).chunk(2, 1)[1][..., 0].to(latent.dtype)
        means[:, :, rows, columns] = mean
        value = (latent[:, :, rows, columns] - mean).round() + mean
        decoded[:, :, rows + margin, columns + margin] = value
    return means
