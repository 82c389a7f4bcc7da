"""Time and peak memory on one large picture, held whole and with its activations recomputed."""

import multiprocessing
import resource
import sys
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from torch.nn.functional import interpolate

import alma
from alma.search import batch_size
from benchmarks import peers, subjects, unseen
from benchmarks.timing import DEVICE, Row, seconds

SIDES = (256, 512, 1024)
EPS, STEPS = 8 / 255, 3


def peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated(DEVICE)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measured(way: str, side: int) -> tuple[float, float, float]:
    """Return one attack's seconds, the MiB that it adds to a fresh process, and its damage."""
    model = unseen.trained("diffusers_vae").to(DEVICE)
    picture = interpolate(unseen.crops(1, 256), side, mode="bilinear").to(DEVICE)
    alma.attack(model, picture[..., :16, :16], steps=1)  # the first call loads what it needs
    found, before = [], peak_bytes()

    def ours() -> torch.Tensor:
        return alma.attack(model, picture, EPS, steps=STEPS, precision="float32").adversarial

    attack = partial(peers.bare_pgd, model, picture, EPS, STEPS, 1) if way == "bare" else ours
    if way == "recomputed":
        mock.patch.object(batch_size, "_PARTS", batch_size._PARTS[1:2] * 2).start()
    took = seconds(lambda: found.append(attack()))
    return took, (peak_bytes() - before) / 2**20, float((model(found[0]) - model(picture)).norm())


def rows() -> Iterator[Row]:
    # Forked from a server, since a spawned process's peak memory starts from its parent's.
    processes = multiprocessing.get_context("forkserver")
    for side in SIDES if subjects.has_package("diffusers") else ():
        with processes.Pool(1, maxtasksperchild=1) as fresh:
            ways = [fresh.apply(measured, (way, side)) for way in ("bare", "whole", "recomputed")]
        bare, whole, recomputed = ways
        for name, (took, peak, _) in zip(("whole", "recomputed"), ways[1:], strict=True):
            start = f"{side} pixels, {name} / bare loop:"
            yield Row(f"{start} {took:.1f} / {bare[0]:.1f} s", took / bare[0])
            yield Row(f"{start} {peak:.0f} / {bare[1]:.0f} MiB", peak / bare[1])
        yield Row(
            f"{side} pixels, damage recomputed / whole", recomputed[2] / whole[2], 1.001, 0.999
        )
