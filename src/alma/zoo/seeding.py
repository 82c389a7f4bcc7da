"""Seeded draws that leave the caller's random state alone."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


def derived_seed(*parts: int | str) -> int:
    """Return an independent seed for each combination of parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the device's global generator, and put its state back afterwards."""
    # torch.manual_seed would reseed every other device as well.
    before = _random_state(device)
    _set_random_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    try:
        yield
    finally:
        _set_random_state(before, device)


def _random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_random_state(state: torch.Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
