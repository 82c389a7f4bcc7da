"""The authors' protocol on small VAEs: their baseline or Eq. 2, their loss or ours, and steps."""

from pathlib import Path

import torch
from torch import Tensor, nn

from alma.api.jobs import job_for
from alma.model import Trace
from alma.paper.compare.authors_protocol import Fit, batched, perturbed
from alma.search.attack import Attack
from alma.tensor_files import read_tensors, write_tensors
from benchmarks.replication import material
from benchmarks.replication.cells import FOLDER, SEEDS, Cell

EPS = 0.07
METHODS = ("alma", "latent", "output", "authors-output")
FEW, MORE, AUTHORS = 600, 6000, 243_000
MARKS = (FEW, 2000, MORE, 20_000, 60_000, 120_000, AUTHORS)
"""The steps after which δ is scored."""
LONG_RUN = ("beta-vae", "authors", 0)
PICTURES, BATCH = 2040, 2
_BETWEEN_SAVES = 2000


class QuickFit(Fit):
    """Takes small batches, so that the authors' number of steps fits a CPU."""

    def __init__(self, attack: Attack, against_input: bool) -> None:
        super().__init__(attack, batched(attack.fitted, BATCH), against_input)
        self._extremes = torch.stack(torch.cat(self.images).aminmax(dim=0))
        self._kept: dict[int, Trace] = {}

    def moved(self, clean: Tensor) -> Tensor:
        """Normalise as if all the pictures were one batch, as in scoring.

        A batch of the authors' 50 spans about the whole range. A small one would be stretched.
        """
        return super().moved(torch.cat([clean, self._extremes]))[: len(clean)]

    def reference(self, clean: Tensor) -> Trace:
        """The study's models draw no noise, so a batch's clean pass is the same in every epoch."""
        number = self.taken % len(self.batches)
        if number not in self._kept:
            self._kept[number] = super().reference(clean)
        return self._kept[number]


def fit(family: str, loss: str, seed: int, method: str, steps: int) -> dict[str, float]:
    """Carry a universal δ on from the mark before, and score it on crops of other photographs."""
    model, images = material.trained(family, loss, seed), _pictures()
    options = {"objective": method.removeprefix("authors-"), "universal": True, "seed": seed}
    job = job_for(model, images, EPS, options)
    state = FOLDER / f"states/{family}_{loss}_{seed}_{method}_{steps}.safetensors"
    # oneDNN takes longer to set up than to run on batches this small.
    with job.traced() as tracer, torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        attack = job.attack(tracer)
        fitting = QuickFit(attack, against_input=method == "authors-output")
        if state.exists():
            _restore(fitting, state)
        elif earlier := [mark for mark in MARKS if mark < steps]:
            Cell(fit, (family, loss, seed, method, earlier[-1])).result()
            _restore(fitting, state.with_stem(f"{family}_{loss}_{seed}_{method}_{earlier[-1]}"))
        while fitting.taken < steps:
            fitting.step()
            if fitting.taken % _BETWEEN_SAVES == 0 or fitting.taken == steps:
                moments = fitting.adam.state[fitting.delta]
                write_tensors(state, {"delta": fitting.delta, **moments})
    return _scored(model, images[attack.scored], fitting.delta.detach())


def of_the_long_run(method: str, steps: int) -> dict[str, float]:
    return Cell(fit, (*LONG_RUN, method, steps)).result()


def random_signs(family: str, loss: str, seed: int) -> dict[str, float]:
    images = _pictures()[1::2]
    signs = torch.randn(images[:1].shape, generator=torch.Generator().manual_seed(seed)).sign()
    return _scored(material.trained(family, loss, seed), images, signs)


def cells() -> list[Cell]:
    models = [(f, loss, s) for f in material.VAES for loss in material.LOSSES for s in SEEDS]
    short = [Cell(fit, (*model, m, MORE)) for model in models if model != LONG_RUN for m in METHODS]
    long = [Cell(fit, (*LONG_RUN, method, AUTHORS)) for method in METHODS]
    return long + short + [Cell(random_signs, LONG_RUN)]


def _pictures() -> Tensor:
    """Return shuffled crops. The even ones, which are fitted, share no photograph with the odd."""
    halves = material.photographs("test", PICTURES).unflatten(0, (2, -1))
    order = torch.randperm(halves.shape[1], generator=torch.Generator().manual_seed(0))
    return halves[:, order].transpose(0, 1).flatten(0, 1)


def _restore(fitting: Fit, state: Path) -> None:
    stored = read_tensors(state)
    fitting.delta.data.copy_(stored.pop("delta"))
    fitting.adam.state[fitting.delta] = stored
    fitting.taken = int(stored["step"])


def _scored(model: nn.Module, clean: Tensor, delta: Tensor) -> dict[str, float]:
    neighbours = torch.stack([delta[..., 1:].flatten(), delta[..., :-1].flatten()])
    measures = material.measures(model, clean, perturbed(clean, delta, EPS, together=True))
    return measures | {"correlation": float(neighbours.corrcoef()[0, 1])}
