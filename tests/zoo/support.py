"""Helpers that the zoo's tests share."""

import json
from contextlib import contextmanager

import torch

from alma.model.restore import seeded
from alma.paper.zoo.families import build
from tests.support import shared


def pictures(count, channels=3, side=8, seed=0):
    """Return smooth random images, which a model can learn in a few steps."""
    coarse = torch.rand(count, channels, 2, 2, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, size=side, mode="bilinear")


def random_model(family, shape=(3, 8, 8)):
    """Return a small model in which no layer is still at its zero start."""
    with seeded(0), torch.no_grad():
        model = build(family, "small", shape).eval()
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


@contextmanager
def recording(model, names):
    """Collect (name, output) for every call of the named submodules."""
    calls = []
    hooks = [
        model.get_submodule(name).register_forward_hook(
            lambda module, inputs, output, name=name: calls.append((name, output))
        )
        for name in names
    ]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def assert_within(actual, expected, tolerance, name=""):
    torch.testing.assert_close(
        actual, expected, atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}"
    )


def listed_shapes(relative):
    rows = (line.split("\t") for line in shared(relative).read_text().splitlines()[1:])
    return {key: json.loads(shape) for key, shape in rows}


def shapes(model):
    return {key: list(value.shape) for key, value in model.state_dict().items()}
