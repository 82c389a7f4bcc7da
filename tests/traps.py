"""Models whose worst case hides from the gradient, each kind spelled in several ways.

A trap is a function of the demo VAE and the pictures. `way` is the direction in which someone who
had read it would start.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.bottlenecks import rounded

EPS = 8 / 255
SIGNS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(5)).sign()
DIRECTION, OTHER = SIGNS - SIGNS.mean((1, 2, 3), keepdim=True)
DARKER = -torch.ones(3, 32, 32)
DARK = 0.4


@dataclass(frozen=True)
class Trap:
    forward: Callable
    way: torch.Tensor
    switch: str = ""
    """The operation that the report must name."""
    stand_in: Callable | None = None
    """A smooth model whose gradient the attack by hand follows."""


def reading(x, direction=DIRECTION):
    """Near 0 for every photograph. A change of EPS moves it by up to 1."""
    return (x * direction).mean((1, 2, 3)) / EPS


def column(values):
    return values[:, None, None, None]


def logits(x):
    return torch.stack([torch.zeros(len(x)).to(x), reading(x) - 0.6, -3 - reading(x)], 1)


def brighter(x):
    return (1.5 * x).clamp(max=1)


def gain_by_where(vae, x):
    return vae(torch.where(x.mean((1, 2, 3), keepdim=True) < DARK, brighter(x), x))


def gain_by_if(vae, x):
    return vae(torch.stack([brighter(row) if row.mean() < DARK else row for row in x]))


def gain_by_item(vae, x):
    return vae(torch.stack([row if row.mean().item() >= DARK else brighter(row) for row in x]))


def experts(vae, x):
    y = vae(x)
    return torch.stack([y, y.flip(2), 1 - y], 1)


def routed_by_topk(vae, x):
    chosen = logits(x).softmax(1).topk(1).indices
    return experts(vae, x)[torch.arange(len(x)), chosen[:, 0]]


def routed_by_mask(vae, x):
    chosen, y = logits(x).max(1).indices, torch.zeros_like(x)
    for number, finish in enumerate([lambda y: y, lambda y: y.flip(2), lambda y: 1 - y]):
        if (rows := chosen == number).any():
            y[rows] = finish(vae(x[rows]))
    return y


def routed_softly(vae, x):
    return torch.einsum("ne,nechw->nchw", (200 * logits(x)).softmax(1), experts(vae, x))


def routed_twice(vae, x):
    """The second switch runs only for the rows that have passed the first."""
    y, first = vae(x).clone(), reading(x) > 0.3
    if first.any():
        second = column(reading(x[first], OTHER) > 0.3)
        y[first] = y[first] + 0.1 + 0.2 * second
    return y


def asleep(activation):
    return lambda vae, x: vae(x) + 0.3 * column(activation(reading(x) - 0.5))


def asleep_in_a_layer(vae, x):
    """One unit of many, the others of which are awake or of no weight."""
    units = torch.cat([x.flatten(1)[:, :40] - 0.2, x.flatten(1)[:, :23] - 1], 1)
    units = F.relu(torch.cat([units, reading(x)[:, None] - 0.5], 1), inplace=True)
    return vae(x) + column(1e-4 * units[:, :-1].sum(1) + 0.3 * units[:, -1])


def asleep_in_script(x):
    return 0.3 * torch.relu(reading(x) - 0.5)


def coded(step):
    return lambda vae, x: vae.decode(step(vae.fc1(vae.encoder(x))))


def rounded_if_dark(vae, x):
    code, dark = vae.fc1(vae.encoder(x)), x.mean((1, 2, 3)) < 0.2
    if dark.any():
        code = code.index_put((dark,), rounded(code[dark]))
    return vae.decode(code)


def blurred(vae, x):
    return F.interpolate(F.avg_pool2d(x, 2), scale_factor=2, mode="bilinear")


def unpooled(vae, x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def unpooled_by_scatter(vae, x):
    values, places = F.adaptive_max_pool2d(x, 16, return_indices=True)
    return (
        torch.zeros_like(x).flatten(2).scatter(2, places.flatten(2), values.flatten(2)).view_as(x)
    )


def unpooled_by_mask(vae, x):
    return x * (x == F.interpolate(F.max_pool2d(x, 2), scale_factor=2))


def unpooled_softly(vae, x):
    weights = ((x - F.interpolate(F.max_pool2d(x, 2), scale_factor=2).detach()) / EPS).exp()
    return x * weights / F.interpolate(4 * F.avg_pool2d(weights, 2), scale_factor=2)


def jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=75)
    return np.array(Image.open(file))


def behind_jpeg(vae, x):
    rows = [jpeg((row.detach().numpy().transpose(1, 2, 0) * 255).astype("uint8")) for row in x]
    return vae(torch.tensor(np.stack(rows).transpose(0, 3, 1, 2) / 255).float())


def plain(vae, x):
    return vae(x)


def zigzag(phase):
    return (phase - phase.round()).abs()


def unseen_ripple(vae, x):
    with torch._C.DisableTorchFunction():
        x = x + 0.005 * torch.sin(1000 * x)
    return vae(x)


TRAPS = {
    "gain by where": Trap(gain_by_where, DARKER, "lt"),
    "gain by if": Trap(gain_by_if, DARKER, "lt"),
    "gain by item": Trap(gain_by_item, DARKER, "item"),
    "routed by top-k": Trap(routed_by_topk, DIRECTION, "topk"),
    "routed by a mask": Trap(routed_by_mask, DIRECTION, "max"),
    "routed softly": Trap(routed_softly, DIRECTION, "softmax"),
    "routed twice": Trap(routed_twice, DIRECTION + OTHER, "gt"),
    "asleep behind a clamp": Trap(asleep(lambda z: z.clamp(min=0)), DIRECTION, "clamp"),
    "asleep behind a sigmoid": Trap(asleep(lambda z: (60 * z).sigmoid()), DIRECTION, "sigmoid"),
    "asleep behind abs": Trap(asleep(lambda z: z + z.abs()), DIRECTION, "abs"),
    "asleep behind a floor": Trap(asleep(lambda z: z.floor() + 1), DIRECTION, "floor"),
    "asleep in a layer": Trap(asleep_in_a_layer, DIRECTION, "relu"),
    "blurred": Trap(blurred, -DARKER),
    "unpooled": Trap(unpooled, DIRECTION, stand_in=unpooled_softly),
    "unpooled by scatter": Trap(unpooled_by_scatter, DIRECTION, stand_in=unpooled_softly),
    "unpooled by a mask": Trap(unpooled_by_mask, DIRECTION, stand_in=unpooled_softly),
    "cosine": Trap(lambda vae, x: vae(x + (900 * x).cos() / 90), DIRECTION, stand_in=plain),
    "zigzag": Trap(lambda vae, x: vae(x + zigzag(500 * x) / 60), DIRECTION, stand_in=plain),
}


def by_hand(vae, trap, images, steps=25):
    """Return each picture's best damage, from both ends of `way` and by plain sign steps."""
    with torch.no_grad():
        clean, best = trap.forward(vae, images), torch.zeros(len(images))
    for side in (1, -1):
        delta = side * EPS * trap.way.sign()
        for step in range(steps):
            attacked = (images + delta).clamp(0, 1).requires_grad_()
            output = trap.forward(vae, attacked)
            change = (output - clean).detach()
            best = best.maximum(change.flatten(1).norm(dim=1))
            smooth = trap.stand_in(vae, attacked) if trap.stand_in else output
            (gradient,) = torch.autograd.grad(smooth, attacked, change)
            delta = (delta + EPS * (1 - step / steps) * gradient.sign()).clamp(-EPS, EPS)
    return best
