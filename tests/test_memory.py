"""An input that does not fit is worked on in parts, with the same result."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import alma
from alma.model.memory import in_parts, recomputed
from alma.search import batch_size
from tests.support import Wrapped


class SmallDevice(TorchDispatchMode):
    """Counts the bytes of every live tensor that was made inside, and refuses more than `most`."""

    def __init__(self, most=float("inf")):
        super().__init__()
        self.most, self.peak, self.sizes = most, 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.sizes.pop, id(storage))
        if sum(self.sizes.values()) > self.most:
            raise torch.OutOfMemoryError("out of memory")
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def deep(middle=lambda z: z, blocks=10):
    def half():
        return [m for _ in range(blocks) for m in (nn.Conv2d(4, 4, 1), nn.SiLU())]

    halves = nn.Sequential(nn.Conv2d(3, 4, 1), *half()), nn.Sequential(*half(), nn.Conv2d(4, 3, 1))
    for layer in (*halves[0][1::2], *halves[1][:-1:2]):
        layer.weight.data = 1.3 * torch.eye(4)[..., None, None] + 0.1 * layer.weight.data
    return Wrapped(nn.ModuleList(halves), lambda inner, x: inner[1](middle(inner[0](x))))


MIDDLES = {
    "smooth": lambda z: z,
    "rounding": lambda z: torch.round(20 * z) / 20,
    "sampling": lambda z: z + 0.01 * torch.randn_like(z),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIDDLES)
def test_an_input_that_does_not_fit_gets_the_same_attack(name):
    model, image = deep(MIDDLES[name]).requires_grad_(False), torch.rand(1, 3, 72, 72)
    expected = alma.attack(model, image, steps=2)
    with SmallDevice() as one_step:
        model(image.clone().requires_grad_()).sum().backward()
    assert expected.damage > expected.noise_damage
    with SmallDevice(0.9 * one_step.peak):
        found = alma.attack(model, image, steps=2)
    assert torch.equal(found.adversarial, expected.adversarial)
    assert found.blockers == expected.blockers


def test_memory_is_saved_before_the_system_would_kill_the_process(monkeypatch):
    model, image = deep().requires_grad_(False), torch.rand(2, 3, 72, 72)
    expected = alma.attack(model, image, steps=2, batch_size=1)
    with SmallDevice() as one_step:
        model(image[:1].clone().requires_grad_()).sum().backward()
    memory = 0.9 * one_step.peak
    monkeypatch.setattr(batch_size, "_memory_of", lambda device: memory)
    with SmallDevice() as tight:
        found = alma.attack(model, image, steps=2)
    assert tight.peak < memory and torch.equal(found.adversarial, expected.adversarial)


@pytest.mark.parametrize("way", [recomputed, lambda forward: forward()])
def test_a_change_in_place_still_stops_the_gradient(way):
    point = torch.rand(2**15, requires_grad=True)
    with in_parts(4), pytest.raises(RuntimeError, match="in place"):
        way(lambda: point.exp().add_(1).sum()).backward()


def test_a_pass_that_differs_when_repeated_is_refused():
    point, lengths = torch.rand(2**16, requires_grad=True), iter((2**16, 2**15))
    with in_parts(4), pytest.raises(alma.AlmaError, match="cannot be repeated"):
        recomputed(lambda: point[: next(lengths)].exp().sum()).backward()
