"""The distributions over pixels that NVAE's last layer describes."""

import torch
from torch import Tensor
from torch.nn import functional

TINY = 1e-5


class Bernoulli:
    """One channel of logits."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits

    def mean(self) -> Tensor:
        return self.logits.sigmoid()

    def draw(self) -> Tensor:
        # Pixels of 0 or 1 have no gradient, and would make the model look robust to attacks.
        return self.mean()

    def log_likelihood(self, images: Tensor) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits(self.logits, images, reduction="none")
        return -loss.sum(1)


class LogisticMixture:
    """Discretised logistics in [−1, 1]. Green's mean is linear in red, and blue's in both."""

    def __init__(self, parameters: Tensor, bits: int) -> None:
        mixtures = parameters.shape[1] // 10
        self.levels = 2**bits - 1
        self.logits = parameters[:, :mixtures]
        # Each is batch × colour × component × height × width.
        parts = parameters[:, mixtures:].unflatten(1, (3, 3, mixtures)).unbind(2)
        self.locations = parts[0]
        self.log_scales = parts[1].clamp(min=-7)
        self.couplings = parts[2].tanh()

    def mean(self) -> Tensor:
        """Return the pixel of the averaged parameters, which is what NVAE calls the mean."""
        weights = self.logits.softmax(1)[:, None]
        return _pixels((weights * self.locations).sum(2), (weights * self.couplings).sum(2))

    def draw(self) -> Tensor:
        gumbel = -(-_uniform_like(self.logits).log()).log()
        chosen = (self.logits + gumbel).argmax(1)[:, None, None].expand(-1, 3, -1, -1, -1)
        location, log_scale, coupling = (
            part.gather(2, chosen).squeeze(2)
            for part in (self.locations, self.log_scales, self.couplings)
        )
        return _pixels(location + log_scale.exp() * _uniform_like(location).logit(), coupling)

    def log_likelihood(self, images: Tensor) -> Tensor:
        """Return log p of each pixel, as batch × height × width."""
        values = (2 * images - 1)[:, :, None]
        red, green, _ = values.unbind(1)
        a, b, c = self.couplings.unbind(1)
        centres = self.locations + torch.stack([0 * a, a * red, b * red + c * green], 1)
        colours = self._log_bin_mass(values, centres)
        return (colours.sum(1) + self.logits.log_softmax(1)).logsumexp(1)

    def _log_bin_mass(self, values: Tensor, centres: Tensor) -> Tensor:
        sharpness = (-self.log_scales).exp()
        middle, half_bin = (values - centres) * sharpness, sharpness / self.levels
        upper, lower = middle + half_bin, middle - half_bin
        mass = upper.sigmoid() - lower.sigmoid()
        # Far in the tails that difference cancels, and density times width takes its place.
        tail = middle - 2 * functional.softplus(middle) + (2 * half_bin).log()
        inner = torch.where(mass > TINY, mass.clamp(min=TINY).log(), tail)
        inner_or_white = torch.where(values > 0.99, functional.logsigmoid(-lower), inner)
        return torch.where(values < -0.999, functional.logsigmoid(upper), inner_or_white)


def _pixels(values: Tensor, couplings: Tensor) -> Tensor:
    red = values[:, 0].clamp(-1, 1)
    green = (values[:, 1] + couplings[:, 0] * red).clamp(-1, 1)
    blue = (values[:, 2] + couplings[:, 1] * red + couplings[:, 2] * green).clamp(-1, 1)
    return (torch.stack([red, green, blue], 1) + 1) / 2


def _uniform_like(like: Tensor) -> Tensor:
    # In half precision 1 − TINY rounds to 1, whose logit is infinite.
    return torch.rand_like(like.float()).clamp(TINY, 1 - TINY)
