"""Five ways to block a gradient, each spelled as different authors would.

Each goes between the halves of the demo VAE. Within a family, all spellings compute the same
function (or nearly, for `saturated`), so one expert's attack is the yardstick for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import alma
from alma import demo

Step = Callable[[Tensor], Tensor]
LEVELS = torch.arange(-40, 41) / 2
KEPT = 12


class Bottlenecked(nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.vae, self.step = alma.load(demo.MODEL).module, step

    def forward(self, images: Tensor) -> Tensor:
        return self.vae.decode(self.step(self.vae.fc1(self.vae.encoder(images))))


@dataclass(frozen=True)
class Family:
    spellings: dict[str, Step]
    expert: Callable[[Tensor, float], Tensor]
    """A hand-written smooth stand-in, with a width to tune."""


class RoundWithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, z):
        return z.round()

    @staticmethod
    def backward(context, gradient):
        return torch.zeros_like(gradient)


def straight_through(step: Step) -> Step:
    return lambda z: z + (step(z) - z).detach()


def rounded(z: Tensor) -> Tensor:
    return torch.round(2 * z) / 2


def soft_rounded(z: Tensor, width: float) -> Tensor:
    return torch.sigmoid((z[..., None] - LEVELS[1:] + 0.25) / width).sum(-1) / 2


ROUNDING = Family(
    {
        "round": rounded,
        "floor": lambda z: torch.floor(2 * z + 0.5) / 2,
        "in place": lambda z: z.mul_(2).round_().div_(2),
        "floor division": lambda z: ((z + 0.25) // 0.5) / 2,
        "rounding mode": lambda z: torch.div(z + 0.25, 0.5, rounding_mode="floor") / 2,
        "remainder": lambda z: z + 0.25 - (z + 0.25) % 0.5,
        "integer cast": lambda z: ((2 * z + 100.5).to(torch.int32) - 100) / 2,
        "bytes": lambda z: ((2 * z + 128).clamp(0, 255).round().byte().float() - 128) / 2,
        "bucketize": lambda z: LEVELS[torch.bucketize(z, LEVELS[1:] - 0.25)],
        "nearest level": lambda z: LEVELS[(z[..., None] - LEVELS).abs().argmin(-1)],
        "fake quantize": lambda z: torch.fake_quantize_per_tensor_affine(z, 0.5, 0, -128, 127),
        "no_grad": torch.no_grad()(rounded),
        "inference mode": lambda z: torch.inference_mode()(rounded)(z).clone(),
        ".data": lambda z: rounded(z.data),
        "straight through": straight_through(rounded),
        "custom function": lambda z: RoundWithoutGradient.apply(2 * z) / 2,
        "numpy": lambda z: torch.from_numpy(np.round(2 * z.detach().numpy()) / 2),
    },
    soft_rounded,
)


def assigned_signs(z: Tensor) -> Tensor:
    signs = torch.ones_like(z)
    signs[z < 0] = -1
    return signs


BINARY = Family(
    {
        "sign": torch.sign,
        "comparison": lambda z: (z > 0).float() * 2 - 1,
        "where": lambda z: torch.where(z >= 0, 1.0, -1.0),
        "masked fill": lambda z: torch.ones_like(z).masked_fill(~(z > 0), -1),
        "assignment": assigned_signs,
        "two masks": lambda z: (z > 0).to(z.dtype) - z.lt(0).type_as(z),
        "rounded sigmoid": lambda z: 2 * torch.sigmoid(z).round() - 1,
        "argmax of two": lambda z: 2.0 * torch.stack([-z, z], -1).argmax(-1) - 1,
        "division": lambda z: z / z.abs(),
    },
    lambda z, width: torch.tanh(z / width),
)

SATURATED = Family(
    {
        "tanh": lambda z: torch.tanh(300 * z),
        "sigmoid": lambda z: 2 * (z / 0.002).sigmoid() - 1,
        "exp": lambda z: 2 / (1 + torch.exp(-600 * z)) - 1,
        "erf": lambda z: torch.erf(z * 250),
        "clamp": lambda z: (z * 250).clamp(-1, 1),
        "hardtanh in place": lambda z: F.hardtanh(z * 250, inplace=True),
        "two relus": lambda z: F.relu(250 * z + 1) - F.relu(250 * z - 1) - 1,
        "rsqrt": lambda z: z * torch.rsqrt(z**2 + 1e-5),
        "reciprocal": lambda z: 2 / (2 * z.abs() + 1e-3) * z,
        "softsign": lambda z: F.softsign(3000 * z),
    },
    BINARY.expert,
)


def drawn_codes() -> Tensor:
    """Return 64 codes of width 4, drawn from the latents of the demo's crops."""
    with torch.no_grad():
        vae = Bottlenecked(lambda z: z).vae
        vectors = vae.fc1(vae.encoder(demo.crops(32).take(range(32)))).reshape(-1, 4)
    return vectors[torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:64]]


CODES = drawn_codes()


def quantiser(pick: Step) -> Step:
    """Make a step from a function of the (16 N) × 64 squared distances."""

    def step(z: Tensor) -> Tensor:
        flat = z.reshape(-1, 4)
        squares = flat.square().sum(1, keepdim=True) - 2 * flat @ CODES.T + CODES.square().sum(1)
        return pick(squares).reshape(z.shape)

    return step


def scattered(squares: Tensor) -> Tensor:
    chosen = torch.zeros(squares.shape)
    chosen.scatter_(1, torch.argmin(squares, dim=1).unsqueeze(1), 1)
    return chosen @ CODES


nearest = quantiser(lambda d: CODES[d.argmin(-1)])
CODEBOOK = Family(
    {
        "index": nearest,
        "embedding": quantiser(lambda d: F.embedding((-d).argmax(1).view(-1, 16), CODES)),
        "one hot": quantiser(lambda d: F.one_hot(d.argmin(1), 64).float() @ CODES),
        "scatter": quantiser(scattered),
        "index select": quantiser(lambda d: CODES.index_select(0, d.min(dim=1).indices)),
        "gather": quantiser(lambda d: CODES.gather(0, d.argmin(1, True).expand(-1, 4))),
        "top 1": quantiser(lambda d: CODES[d.topk(1, largest=False)[1].squeeze(-1)]),
        "argsort": quantiser(lambda d: CODES[d.argsort(1)[:, 0]]),
        "equals minimum": quantiser(lambda d: (d == d.amin(1, keepdim=True)).float() @ CODES),
        "equals index": quantiser(
            lambda d: (d.argmin(1)[:, None] == torch.arange(64)).float() @ CODES
        ),
        "cold softmax": quantiser(lambda d: torch.softmax(-d / 1e-5, dim=1) @ CODES),
        "straight through": straight_through(nearest),
        "no_grad": torch.no_grad()(nearest),
    },
    lambda z, width: quantiser(lambda d: (-d / width).softmax(1) @ CODES)(z),
)


def gathered_top(z: Tensor) -> Tensor:
    indices = z.abs().topk(KEPT, dim=1).indices
    return torch.zeros_like(z).scatter(1, indices, z.gather(1, indices))


def soft_top(z: Tensor, width: float) -> Tensor:
    edge = z.detach().abs().topk(KEPT + 1).values[:, -2:].mean(1, keepdim=True)
    return z * torch.sigmoid((z.abs() - edge) / width)


SPARSE = Family(
    {
        "scatter": gathered_top,
        "mask": lambda z: z * torch.zeros_like(z).scatter_(-1, z.abs().topk(KEPT).indices, 1.0),
        "last of top": lambda z: z * (z.abs() >= z.abs().topk(KEPT)[0][:, -1:]),
        "kthvalue": lambda z: z.where(z.abs() > z.abs().kthvalue(64 - KEPT, 1, True)[0], 0),
        "zeroed rest": lambda z: z.scatter(1, z.abs().argsort(1)[:, :-KEPT], 0.0),
        "values": lambda z: z.sign() * torch.zeros_like(z).scatter(1, *z.abs().topk(KEPT)[::-1]),
    },
    soft_top,
)

FAMILIES = {
    "rounding": ROUNDING,
    "binary": BINARY,
    "saturated": SATURATED,
    "codebook": CODEBOOK,
    "sparse": SPARSE,
}


def expert_damage(family: Family, images: Tensor, eps: float, restarts: int, steps: int) -> float:
    """Attack the first spelling by hand: BPDA and sign steps, over restarts and widths."""
    exact = next(iter(family.spellings.values()))
    model, best = Bottlenecked(exact).requires_grad_(False), torch.zeros(len(images))
    clean, draws = model(images), torch.Generator().manual_seed(0)
    for restart in range(restarts):

        def step(z: Tensor, width: float = (0.1, 0.05, 0.2, 0.4)[restart % 4]) -> Tensor:
            soft = family.expert(z, width)
            return exact(z.detach()) + (soft - soft.detach())

        model.step, velocity = step, 0
        delta = eps * torch.randn(images.shape, generator=draws).sign()
        for taken in range(steps):
            attacked = (images + delta).clamp(0, 1).requires_grad_()
            damage = (model(attacked) - clean).flatten(1).norm(dim=1)
            best = torch.maximum(best, damage.detach())
            (gradient,) = torch.autograd.grad(damage.square().sum(), attacked)
            velocity = velocity / 2 + F.normalize(gradient, 1, (1, 2, 3), eps=1e-30)
            size = eps * (1 + np.cos(np.pi * taken / steps)) / 2
            delta = (attacked.detach() - images + size * velocity.sign()).clamp(-eps, eps)
    return float(best.mean())
