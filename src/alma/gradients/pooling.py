"""A smooth stand-in for unpooling, which puts each window's maximum back where it came from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from alma.gradients.sites import Site


@dataclass(frozen=True)
class Pooling:
    """The indices from max-pooling `source` over its last axes, in any shape."""

    source: Tensor
    pooled: torch.Size
    """The sizes of those axes afterwards."""
    site: Site

    def unpooled(self, values: Tensor, like: Tensor) -> Tensor:
        """Share each value out over its window, by a softmax of what was pooled there."""
        width = self.site.width(self.source)
        axes = len(self.pooled)
        if width is None or like.numel() != self.source.numel():
            raise ValueError("the result is not shaped like what was pooled")
        windows = self._windows()
        logits = (self.source / width).flatten(-axes)
        values = values.reshape(*logits.shape[:-1], -1)
        top = torch.full_like(values, -torch.inf).detach()
        top = top.scatter_reduce(-1, windows.expand_as(logits), logits.detach(), "amax")
        weights = (logits - top[..., windows]).clamp(min=-30).exp()
        totals = torch.zeros_like(top).index_add(-1, windows, weights)
        soft = (weights * (values / totals)[..., windows]).reshape(like.shape)
        self.site.sites.used(self.site.key, "sparse", soft)
        return soft

    def _windows(self) -> Tensor:
        """Give each position one window. Where windows overlap, that is the nearest."""
        windows = torch.zeros((), dtype=torch.long, device=self.source.device)
        for before, after in zip(self.source.shape[-len(self.pooled) :], self.pooled, strict=True):
            stride = max(round(before / after), 1)
            own = (torch.arange(before, device=windows.device) // stride).clamp(max=after - 1)
            windows = windows[..., None] * after + own
        return windows.flatten()
