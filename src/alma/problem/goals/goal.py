"""What every goal offers to a search, the checks and a report."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Trace, Tracer, Wanted
from alma.model.nested import map_tensors, tensors_in
from alma.model.restore import borrowed
from alma.problem.goals.words import Phrases
from alma.problem.threats.eps import parse_number


@dataclass(frozen=True, kw_only=True)
class Clean(Trace):
    """The pass over a batch's own inputs, which have these `indices` in their data set."""

    tracer: Tracer
    goal: "Goal"
    indices: Sequence[int]
    seeds: Sequence[int]

    @cached_property
    def score(self) -> Tensor:
        return self.goal.score(self, self)

    def select(self, rows: Tensor, indices: Sequence[int]) -> "Clean | None":
        """Return the pass over some rows, which have these `indices`, if it can be cut out."""
        parts = {name: getattr(self, name) for name in Trace.__dataclass_fields__}
        # What else the model returns, or keeps inside, need not have its rows first.
        if self.watched or not isinstance(self.returned, Tensor | None):
            return None
        if any(tensor.shape[:1] != self.input.shape[:1] for tensor in tensors_in(parts)):
            return None
        seeds = [self.seeds[row] for row in rows.tolist()] if self.seeds else self.seeds
        cut = map_tensors(lambda tensor: tensor[rows], parts)
        return replace(self, **cut, tracer=self.tracer.on(indices), indices=indices, seeds=seeds)


class Goal:
    """One score per input. A subclass gives `score`, and the attributes that differ."""

    name = "custom"
    quantity = "score"
    """What a report calls the score."""
    unit = ""
    higher_is_worse = True
    wanted = Wanted()
    """The parts of a pass that `score` reads."""
    rewards_distortion = False
    """Whether moving any layer tends to help, so that the paper's objectives are worth a try."""
    stops_at_threshold = False
    """Whether only the threshold matters, so that an input which has crossed it is finished."""
    enough: float | None = None
    """A score past the threshold at which a search may stop, where that is not all that counts."""
    is_set_against_no_model = False
    """Whether an audit also attacks the goal with no autoencoder in front."""
    is_damage = False
    """Whether the score is how far the output moves."""
    is_quality = False
    """Whether the score is the output's PSNR against the original."""
    is_share = False
    """Whether the score runs from 0 to 1, and is shown in percent."""
    steers = False
    """Whether the attacked inputs are what the user is after, so that nothing is to be defended."""
    opposite = ""
    """The name of the goal that asks the reverse of the same threshold."""
    phrases = Phrases()
    threshold: float | None = None
    notes: Sequence[str] = ()
    """What `fitted` assumed, in sentences for the report."""
    files: Sequence[Path] = ()
    """The files that `fitted` read."""

    def __init__(self, threshold: float | None = None) -> None:
        self.threshold = checked_threshold(threshold)

    @property
    def modules(self) -> Sequence[nn.Module]:
        """The models that it runs. They are frozen and restored as the autoencoder is."""
        return ()

    @property
    def is_for_each_input(self) -> bool:
        """Whether it holds something for each of the inputs, such as a label."""
        return False

    @property
    def classes(self) -> Sequence[str]:
        """The names of its `answers`."""
        return ()

    def answers(self, trace: Trace) -> Tensor | None:
        """Return the number of each input's class, for a goal that classifies."""
        return None

    @contextmanager
    def frozen(self, device: torch.device) -> Iterator[None]:
        with ExitStack() as held:
            for module in self.modules:
                held.enter_context(borrowed(module, device, copy_weights=False))
            yield

    def fitted(self, tracer: Tracer, samples: Samples) -> "Goal":
        """Return this goal ready for a model and its data, or say why it does not fit them."""
        return self

    def score(self, attacked: Trace, clean: Clean) -> Tensor:
        """Score each input from the passes' `input`, `output`, `latents` or `returned`."""
        raise NotImplementedError

    def loss(self, attacked: Trace, clean: Clean) -> Tensor:
        """Return what a search climbs. Override it where the score has no useful gradient."""
        return self.sign * self.score(attacked, clean)

    def read(self, attacked: Trace, clean: Clean) -> tuple[Tensor, ...]:
        """Compute a pass's `readings`. Steps that block a gradient here are repaired too."""
        return ()

    def details(self, attacked: Trace, clean: Clean) -> dict[str, Tensor]:
        """Return what a report shows of the worst cases beside their scores, a row for each."""
        return {}

    def only(self, indices: Sequence[int]) -> "Goal":
        """Return this fitted goal for some of its inputs, numbered anew."""
        return self

    def tried(self, tracer: Tracer, samples: Samples) -> Clean:
        """Return the clean pass over a few inputs, for `fitted` to examine."""
        indices = samples.probed
        inputs = samples.probe().to(tracer.device)
        return self.clean(tracer, inputs, indices, range(len(indices)), self.wanted)

    @torch.no_grad()
    def clean(
        self,
        tracer: Tracer,
        inputs: Tensor,
        indices: Sequence[int],
        seeds: Sequence[int],
        wanted: Wanted,
    ) -> Clean:
        tracer = tracer.on(indices)
        trace = tracer.trace(inputs, wanted, seeds)
        clean = Clean(**vars(trace), tracer=tracer, goal=self, indices=indices, seeds=seeds)
        with tracer.noise(seeds):
            return replace(clean, readings=self.read(clean, clean))

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_worse else -1

    def gain(self, score: Tensor, clean_score: Tensor) -> Tensor:
        """Return how far the attacker got. A model that returns NaN is the worst case."""
        return (self.sign * (score - clean_score)).nan_to_num(float("inf"), float("inf"))

    def met(self, score: Tensor) -> Tensor:
        """Tell which scores lie on the attacker's side of the threshold."""
        assert self.threshold is not None
        return ((score > self.threshold) == self.higher_is_worse) | score.isnan()

    def succeeded(self, score: Tensor, clean_score: Tensor) -> Tensor | None:
        """Tell which inputs crossed the threshold. One that started past it is no win."""
        return None if self.threshold is None else self.met(score) & ~self.met(clean_score)


def checked_threshold(given: object) -> float | None:
    threshold = None if given is None else parse_number(given, "The threshold")
    if threshold is not None and not math.isfinite(threshold):
        raise AlmaError(f"The threshold is {given}. Give a finite number.")
    return threshold


def one_per_input(value: object, clean: Clean, source: str) -> Tensor:
    """Check what a user's function returned."""
    if not isinstance(value, Tensor) or value.numel() != len(clean.input):
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise AlmaError(
            f"{source} gave {found} for {len(clean.input)} inputs. Return a tensor with one "
            "value per input, as .flatten(1).mean(1) does."
        )
    return value.reshape(-1).to(clean.input)
