"""Small random networks of views, writes in place, dropout, residuals and every covered curve.

`python -m tests.random_networks FIRST LAST` checks the proofs of those seeds.
"""

import random
import sys
from collections import Counter

import torch
from torch import nn
from torch.nn import functional as F

import alma
from alma.goals import Damage, FalseAlarm, Hide
from alma.model import traced
from alma.problem.problem import Problem
from alma.proofs.proof_options import Proving
from alma.proofs.prover import Prover
from alma.threats import Threat

WIDTH = 4
CURVES = [
    F.relu, F.relu6, F.hardtanh, torch.abs, torch.tanh, torch.sigmoid,
    lambda z: F.leaky_relu(z, 0.3),
    lambda z: F.prelu(z, torch.tensor([-0.5])),
    lambda z: z.clamp(-0.4, 0.7),
    lambda z: torch.maximum(z, 0.1 * z),
    lambda z: torch.where(z > 0, z, 0.2 * z),
    F.gelu, F.silu, F.elu, F.selu, F.softplus, F.hardswish, torch.erf,
    lambda z: F.gelu(z, approximate="tanh"),
    lambda z: F.celu(z, 0.5),
    lambda z: F.softplus(z, 2, 3),
    lambda z: z * z.roll(1, 1).tanh(),
    lambda z: z.tanh().square(),
    lambda z: torch.minimum(z, z.flip(1) - 1),
    lambda z: F.max_pool1d(z[:, None], 3, 1, 1)[:, 0],
    lambda z: z.view(-1, 2, 2).max(2).values.repeat(1, 2),
    lambda z: (z.tanh().view(-1, 2, 2) @ z.view(-1, 2, 2)).flatten(1),
]  # fmt: skip
WRITES = [
    torch.relu_, torch.tanh_, torch.sigmoid_, torch.abs_,
    lambda z: F.leaky_relu(z, 0.1, inplace=True),
    lambda z: F.relu6(z, inplace=True),
    lambda z: z.mul_(-1.5),
    lambda z: z.add_(0.5),
]  # fmt: skip
FAR_WRITES = [lambda z: z.clamp_(min=-80), lambda z: F.hardtanh(z, -90, 90, inplace=True)]
"""These change nothing near the inputs, so no sampled point shows that one was lost."""
VIEWS = [
    lambda z: z,
    lambda z: z[:, 1:3],
    lambda z: z.view(-1, 2, 2).transpose(1, 2)[:, 0],
    lambda z: z.chunk(2, 1)[1],
    lambda z: z.t(),
    lambda z: z.reshape(-1),
    lambda z: z.detach(),
    lambda z: z.contiguous().float(),
    lambda z: z.flip(1),
    lambda z: z.clone(),
    lambda z: F.dropout(z, 0.3, training=False),
    lambda z: F.dropout(z, 0.3, training=False),
    lambda z: F.alpha_dropout(z, 0.3, training=False),
    lambda z: z.unsafe_chunk(2, 1)[0],
]


class RandomNetwork(nn.Module):
    """Each step reads earlier tensors, and the output sums them all, so that every write shows."""

    def __init__(self, seed):
        super().__init__()
        draws = random.Random(seed)
        torch.manual_seed(seed)
        self.size = draws.randint(1, 3)
        self.writes = FAR_WRITES if seed % 2 else WRITES
        self.first = nn.Linear(self.size, WIDTH)
        self.layers, self.steps = nn.ModuleList(), []
        for _ in range(draws.randint(2, 6)):
            kind = draws.choice(
                [
                    "linear",
                    "norm",
                    "curve",
                    "residual",
                    "write",
                    "write",
                    "assign",
                    "curve",
                    "curve",
                    "recurrent",
                ]
            )
            self.steps.append((kind, *(draws.randrange(1000) for _ in range(3))))
            self.layers.append(nn.BatchNorm1d(WIDTH) if kind == "norm" else nn.Linear(WIDTH, WIDTH))
            if kind == "recurrent":
                self.layers[-1] = draws.choice([nn.LSTM, nn.GRU, nn.RNN])(2, 2, batch_first=True)
            if kind == "norm":
                self.layers[-1](2 * torch.randn(8, WIDTH) + 1)
        self.last = nn.Linear(WIDTH, self.size)
        self.eval().requires_grad_(False)

    def forward(self, x):
        held = [self.first(x)]
        for (kind, which, one, other), layer in zip(self.steps, self.layers, strict=True):
            z = held[which % len(held)]
            if kind in ("linear", "norm"):
                held.append(layer(z))
            elif kind == "curve":
                held.append(CURVES[one % len(CURVES)](layer(z)))
            elif kind == "recurrent":
                held.append(3 * layer(z.reshape(-1, 2, 2))[0].flatten(1))
            elif kind == "residual":
                held.append(z - held[other % len(held)].roll(1, 1))
            elif kind == "write":
                before = z.clone()
                self.writes[one % len(self.writes)](VIEWS[other % len(VIEWS)](z))
                held.append(5 * (z - before))
            else:
                z[:, one % WIDTH] = layer(held[other % len(held)])[:, 0]
        return self.last(sum(held))


FORM = torch.tensor([[2.0, -1, 0.5], [-1, 1.5, 0], [0.5, 0, 1]])


def quadratic(x, y, form=FORM):
    residual = y - x - 0.3
    return ((residual @ form[: x.shape[1], : x.shape[1]]) * residual).sum(1)


ERRORS = [
    (None, lambda r: r.square().mean(1)),
    ("mae", lambda r: r.abs().mean(1)),
    ("l2", lambda r: r.norm(dim=1)),
    ("max", lambda r: r.abs().amax(1)),
    (quadratic, lambda r: quadratic(0 * r, r)),
    (lambda x, y: quadratic(x, y).sqrt(), lambda r: quadratic(0 * r, r).sqrt()),
    (lambda x, y: quadratic(x, y, -FORM), lambda r: -quadratic(0 * r, r)),
    (lambda x, y: (x - y).abs().amax(1), lambda r: r.abs().amax(1)),
]
"""As a goal is given it, and as a formula of the residual."""


def legal_points(centre, threat):
    """Return a dense grid of what the threat allows. A category is the first two of the values."""
    swaps, free = bool(threat.category), len(centre) - 2 * bool(threat.category)
    steps = torch.linspace(-threat.eps, threat.eps, {0: 1, 1: 20_001, 2: 301, 3: 45}[free])
    changes = torch.cartesian_prod(*[steps] * free).reshape(-1, free) if free else torch.zeros(1, 0)
    if threat.norm == "l2":  # which puts many on the sphere
        changes = changes * (threat.eps / changes.norm(dim=1, keepdim=True)).clamp(max=1)
    changes = changes if threat.only is None else changes.clamp(min=0)
    rest = centre[len(centre) - free :] + changes
    if not swaps:
        return rest
    members = [centre[:2]] if threat.only is not None else torch.eye(2)
    return torch.cat([torch.cat([each.expand(len(rest), 2), rest], 1) for each in members])


def scores_on_a_grid(model, centre, threat, goal, formula):
    points = legal_points(centre, threat)
    if isinstance(goal, Damage):
        return (model(points) - model(centre[None])).norm(dim=1)
    return formula(model(points) - points)


def check(seed):
    """Raise if a point of the grid passes a bound. Otherwise return what the proof came to."""
    model, draws = RandomNetwork(seed), random.Random(f"question {seed}")
    rows, eps = torch.randn(2, model.size), 400.0 if seed % 2 else draws.choice([0.1, 1.0, 5.0])
    kind, (error, formula) = draws.choice([Hide, FalseAlarm, Damage]), draws.choice(ERRORS)
    # A threshold that nothing reaches leaves the bound to be tightened as far as it goes.
    goal = Damage(1e12) if kind is Damage else kind(-1e12 if kind is Hide else 1e12, error)
    limits = {"norm": draws.choice(["linf", "l2"]), "only": draws.choice([None, None, "up"])}
    if model.size > 1 and draws.random() < 0.3:
        limits["category"], rows[:, :2] = ["k", "k", ""][: model.size], torch.eye(2)
    threat, options = Threat(eps, bounded=False, **limits), Proving(True, splits=20, tighten=True)
    try:
        # With no attack beside it, which could expose a false bound and have it refused.
        with traced(alma.Autoencoder(model, value_range=None), rows) as tracer:
            prover = Prover(Problem(tracer, goal, threat), rows, len(rows), options)
            bounds = prover.bracket(threat, rows, range(len(rows)), rows).bound
    except alma.AlmaError as refusal:
        # Any other refusal means that the graph was misread, and was caught only by luck.
        assert "writes in place to memory that unsafe_chunk shares" in str(refusal), refusal
        return "refused"
    tight = True
    for row, bound in zip(rows, bounds.tolist(), strict=True):
        scores = scores_on_a_grid(model, row, threat, goal, formula)
        worst = float(scores.min() if kind is Hide else scores.max())
        assert goal.sign * (bound - worst) >= 0, f"seed {seed}: {worst} passes the bound {bound}"
        tight &= abs(bound - worst) <= 0.1 * abs(worst) + 1e-3
    return "tight" if tight else "loose"


if __name__ == "__main__":
    found = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        found[check(seed)] += 1
        print(f"up to seed {seed}: {dict(found)}", flush=True)
