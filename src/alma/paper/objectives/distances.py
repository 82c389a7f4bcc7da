"""The paper's four distances. Each takes two batches and returns one value per row."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import mse_loss

from alma.rows import row_mean, row_sum

Distance = Callable[[Tensor, Tensor], Tensor]

# Keeps values and gradients finite on constant and all-zero tensors.
_FLOOR = 1e-12


def l2(a: Tensor, b: Tensor) -> Tensor:
    """Mean squared difference."""
    return row_mean(mse_loss(a, b, reduction="none"))


def wasserstein(a: Tensor, b: Tensor) -> Tensor:
    """Mean absolute difference of the sorted values."""
    first, second = (side.reshape(len(side), -1).sort().values for side in (a, b))
    return row_mean((first - second).abs())


def skl(a: Tensor, b: Tensor) -> Tensor:
    """KL(p‖q)/2 + KL(q‖p)/2, for Gaussians with each side's mean and (population) variance."""
    (var_a, mean_a), (var_b, mean_b) = _moments(a), _moments(b)
    # Written with differences, so that nearly equal sides do not cancel to rounding noise.
    gap = var_a - var_b
    return ((gap / var_a) * (gap / var_b) + (mean_a - mean_b) ** 2 * (1 / var_a + 1 / var_b)) / 4


def cosine(a: Tensor, b: Tensor) -> Tensor:
    """1 − cos, computed as half the squared distance of the unit vectors, which cannot cancel."""
    (unit_a, length_a), (unit_b, length_b) = _unit(a), _unit(b)
    # Against a zero vector there is no angle; the last term makes that distance 1.
    return (row_sum((unit_a - unit_b).square()) + (length_a - length_b).square()) / 2


def _moments(batch: Tensor) -> tuple[Tensor, Tensor]:
    flat = batch.reshape(len(batch), -1)
    return flat.var(1, correction=0) + _FLOOR, flat.mean(1)


def _unit(batch: Tensor) -> tuple[Tensor, Tensor]:
    flat = batch.reshape(len(batch), -1)
    energy = flat.square().sum(1, keepdim=True)
    return flat * (energy + _FLOOR).rsqrt(), (energy > 0)[:, 0].to(flat.dtype)


DISTANCES: dict[str, Distance] = {
    "l2": l2,
    "wasserstein": wasserstein,
    "skl": skl,
    "cosine": cosine,
}
