"""The time and memory of one encoder-only ALMA step on the published architectures.

The weights are random. Usage: python -m benchmarks.full_size nvae|diffae
"""

import resource
import sys

import torch

from alma.api.jobs import job_for
from alma.gradients import Relaxation
from alma.loading.models import wrap
from alma.paper.zoo.families import build
from benchmarks.timing import seconds

SHAPES = {"nvae": (3, 64, 64), "diffae": (3, 256, 256)}

if __name__ == "__main__":
    family = sys.argv[1]
    torch.manual_seed(0)
    model, image = wrap(build(family, "paper", SHAPES[family])), torch.rand(1, *SHAPES[family])
    job = job_for(model, image, 0.05, {"objective": "alma", "steps": 1, "encoder_only": True})
    with job.traced() as tracer:
        search = job.attack(tracer).search
        batch = search.batch(image, [0])
        delta = batch.region.random(torch.Generator().manual_seed(0))

        def step() -> None:
            gradient = batch.slope(delta, search.methods[0].loss, Relaxation.even(delta), 0)[1]
            assert gradient.isfinite().all() and gradient.any()

        step()  # this one also caches the clean pass
        took = seconds(step)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{family}: {took:.1f} s per step on one image; peak memory {peak:.1f} GiB, set-up included"
    )
