"""The real bit stream of a briefly trained CompressAI hyperprior, under alma and under tuned PGD.

Exits 1 if PGD lengthens it more.
"""

import sys
from typing import Any

import torch
from torch import Tensor

import alma
from alma.data import DataOptions, open_samples
from benchmarks.pgd import tuned_runs
from benchmarks.timing import SHARED
from tests.adapters.compressai_support import models

EPS, STEPS, SIDE = 8 / 255, 200, 64


def crops(part: str, count: int) -> Tensor:
    reading = DataOptions(size=SIDE, crops=count)
    return open_samples(SHARED / "photos" / part, reading).take(range(count))


def bits(likelihoods: list[Tensor]) -> Tensor:
    return sum(-part.log2().flatten(1).sum(1) for part in likelihoods) / SIDE**2


def trained() -> Any:
    torch.manual_seed(0)
    codec, pictures = models().ScaleHyperprior(16, 24), crops("train", 800)
    optimizer = torch.optim.Adam(codec.parameters(), 2e-3)
    for _ in range(1200):
        batch = pictures[torch.randint(len(pictures), (8,))]
        returned = codec(batch)
        distortion = 0.02 * 255**2 * (returned["x_hat"] - batch).square().mean()
        optimizer.zero_grad()
        (distortion + bits(list(returned["likelihoods"].values())).mean()).backward()
        torch.nn.utils.clip_grad_norm_(codec.parameters(), 1.0)
        optimizer.step()
    codec.eval().update(update_quantiles=True)
    return codec.requires_grad_(False)


def main() -> int:
    codec, pictures = trained(), crops("test", 8)

    def unrounded(images: Tensor) -> Tensor:
        y = codec.g_a(images)
        z = codec.h_a(y.abs())
        of_z = codec.entropy_bottleneck._likelihood(z.transpose(0, 1).flatten(1)[:, None])[0]
        of_z = of_z.reshape(z.shape[1], len(z), -1).transpose(0, 1)
        of_y = codec.gaussian_conditional._likelihood(y, codec.h_s(z))
        return bits([codec.gaussian_conditional.likelihood_lower_bound(p) for p in (of_y, of_z)])

    def estimated(images: Tensor) -> Tensor:
        y = codec.g_a(images)
        z, of_z = codec.entropy_bottleneck(codec.h_a(y.abs()))
        return bits([codec.gaussian_conditional(y, codec.h_s(z))[1], of_z])

    def real(images: Tensor) -> float:
        streams = codec.compress(images)["strings"]
        return 8 * sum(len(stream) for part in streams for stream in part) / images[:, 0].numel()

    result = alma.attack(codec, pictures, EPS, goal=alma.goals.Rate(), steps=STEPS)
    box = (pictures - EPS).clamp(min=0), (pictures + EPS).clamp(max=1)
    theirs, setting = max(
        (real(x), name) for name, x in tuned_runs(unrounded, estimated, *box, STEPS)
    )
    ours = real(result.adversarial)
    print(f"Real bpp: clean {real(pictures):.3f}, PGD {theirs:.3f} ({setting}), alma {ours:.3f}")
    print(f"Estimated: clean {result.clean_score.mean():.3f}, alma {result.score.mean():.3f}")
    return int(ours < theirs)


if __name__ == "__main__":
    sys.exit(main())
