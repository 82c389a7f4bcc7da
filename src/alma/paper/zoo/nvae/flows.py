"""Autoregressive shifts of a latent group. They keep volume, so densities need no correction."""

import torch
from torch import Tensor, nn

from alma.paper.zoo.nvae.convolutions import NormalisedConv, named

EXPANSION = 6


def flow(channels: int) -> nn.Module:
    """Return two steps that read the map in opposite orders."""
    return named(cell1=Shift(channels, backwards=False), cell2=Shift(channels, backwards=True))


class Shift(nn.Module):
    """u − t(u), where each element of t sees only the elements of u that come before it."""

    def __init__(self, channels: int, *, backwards: bool) -> None:
        super().__init__()
        hidden = EXPANSION * channels
        channel, owner = torch.arange(channels), torch.arange(hidden) // EXPANSION
        widening = _mask(channel < owner[:, None], 3, backwards)
        depthwise = _mask(torch.ones(hidden, 1), 5, backwards)
        narrowing = _mask(owner <= channel[:, None], 1, backwards)
        features = nn.Sequential(
            NormalisedConv(channels, hidden, 3, bias=False, mask=widening),
            nn.ELU(),
            NormalisedConv(hidden, hidden, 5, groups=hidden, bias=False, mask=depthwise),
            nn.ELU(),
        )
        self.conv = named(convz=features)
        # The published weights were trained with this second ELU straight after the first.
        self.mu = named(elu=nn.ELU(), conv_0=NormalisedConv(hidden, channels, 1, mask=narrowing))

    def forward(self, latent: Tensor) -> Tensor:
        return latent - self.mu(self.conv(latent))


def _mask(centre: Tensor, size: int, backwards: bool) -> Tensor:
    """Keep the kernel positions on one side of the centre, and `centre`'s pairs at the centre."""
    position, middle = torch.arange(size * size), size * size // 2
    kept = (position > middle if backwards else position < middle).float()
    mask = kept.repeat(*centre.shape, 1)
    mask[:, :, middle] = centre
    return mask.unflatten(2, (size, size))
