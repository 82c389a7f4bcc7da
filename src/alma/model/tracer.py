"""Run a model once, and collect what an objective needs from that pass."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError, first_line, is_out_of_memory, tolerating
from alma.model import returns
from alma.model.crops import Operations, centre, crop_sides
from alma.model.integers import is_quantised
from alma.model.layout import EncoderFinished, ModuleCall, Tap, find_layout, watching
from alma.model.ledger import Ledger
from alma.model.mixing import agree, mixes_rows
from alma.model.noise import SeededNoise
from alma.model.restore import borrowed
from alma.model.wrapper import Autoencoder

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Trace:
    """One forward pass. `ends` is its output, or its latents where it stopped at those."""

    input: Tensor
    received: Tensor
    """What reached the model: the input, after the threat's `through`."""
    ends: tuple[Tensor, ...]
    latents: tuple[Tensor, ...] = ()
    layers: tuple[Tensor, ...] = ()
    returned: Any = None
    """All that the model returned, such as likelihoods and codes."""
    readings: tuple[Tensor, ...] = ()
    """What `Wanted.read` computed from the other fields, such as a bit rate."""
    watched: tuple[Tensor, ...] = ()
    """What `Wanted.watch` saw inside the model."""
    ends_in_readings: bool = False

    @property
    def output(self) -> Tensor:
        return self.ends[0]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Trace":
        parts = ("ends", "latents", "layers", "readings", "watched")
        changed: Any = {part: tuple(map(change, getattr(self, part))) for part in parts}
        return replace(self, **changed)


@dataclass(frozen=True)
class Wanted:
    """The parts of a pass to keep. Without `output`, the pass ends at the last latent."""

    output: bool = True
    latents: bool = False
    layers: bool = False
    read: Callable[[Trace], tuple[Tensor, ...]] | None = None
    """Runs as a part of the pass, with its noise and its repairs."""
    watch: Callable[[nn.Module, list[Tensor], bool], AbstractContextManager[Any]] | None = None
    """Makes a context manager that surrounds the model's call, and collects tensors into the list.
    If its last argument is true, it ends the pass once it has them all."""
    ends_in_readings: bool = False
    """Whether the output matters only through what is `read`, so that a gradient must pass that."""
    depths: range | None = None
    """Which of the layers to keep, if not all."""
    share: float = 1.0
    """The share of a full pass to charge to the ledger, where `trace`'s `mode` ends it early."""
    served: bool = False
    """Whether the output must be that of the model as it is deployed. It has no gradient."""


class Tracer:
    """Runs a model and records its layers and latents, for inputs shaped like `sample`.

    Make one with `traced`, which freezes the model meanwhile and restores it afterwards.
    """

    def __init__(
        self, model: Autoencoder, sample: Tensor, encoder_only: bool, through: Step | None = None
    ) -> None:
        self.model = model
        self.device = model.placement()[0] or sample.device
        self.bounded = model.value_range is not None
        self.encoder_only = encoder_only or model.hints.encoder_only
        self.through = through
        self.indices: Sequence[int] | None = None
        """The indices in the data of the next passes' inputs, which pick their `arguments`."""
        self.transfer_from: Tracer | None = None
        """A similar model with a gradient, whose worst changes a search by queries tries first."""
        self.draws: list[str] = []
        """The random operations of one pass, by name."""
        self.repeatable = True
        """False where the model has a source of noise that cannot be seeded."""
        self.mixes_rows = False
        """Whether one input's output depends on the others in its batch."""
        self.ledger = Ledger(sample[0].numel())
        """Shared by all the copies of this tracer."""
        rows = sample.to(self.device)[torch.arange(3) % len(sample)]
        self.crop, at_full_size = self._find_crop(rows[:1])
        """The side of a crop that the model treats as it does the whole input, if there is one."""
        rows = centre(rows, self.crop)
        small, first = self._probe(rows[:2], first_seed=0)
        # The middle row gets another neighbour on each side, for a model that looks either way.
        before = rows[2] if len(sample) > 2 else rows[0].flip(-1)
        between = torch.stack([before, rows[1], rows[0]])
        large, second = self._probe(between, first_seed=0 if self.draws else 1)
        self.layout = find_layout(
            small, large, at_full_size, model.hints.layers, model.hints.latent
        )
        if first is not None and second is not None:
            differs = not agree(first[1], second[1])
            if differs:
                self._look_for_noise(rows[:2], first)
            if differs or self.draws:
                self.mixes_rows = mixes_rows(lambda batch: self._probe(batch, 0)[1], rows[:2])
        self.probing = self.ledger.spent
        """The steps that finding all this took."""

    @property
    def random(self) -> bool:
        return bool(self.draws)

    @property
    def depends_on_batch(self) -> bool:
        """Whether it mixes rows by more than rounding them to integers at one scale."""
        return self.mixes_rows and not is_quantised(self.model.module)

    @property
    def searched(self) -> Wanted:
        """The part of the model that a gradient may go through."""
        return Wanted(output=not self.encoder_only)

    def on(self, indices: Sequence[int] | None) -> "Tracer":
        """Return a tracer for these rows of the data, which get their own labels or the like."""
        tracer = copy.copy(self)
        tracer.indices = indices
        return tracer

    def behind(self, through: Step | None) -> "Tracer":
        """Return a tracer whose inputs pass `through` something on their way to the model."""
        tracer = copy.copy(self)
        tracer.through = through
        return tracer

    def direct(self) -> "Tracer":
        return self.behind(None)

    def run(self, images: Tensor, served: bool = False) -> tuple[Tensor, Any]:
        self.ledger.charge(images)
        return self.model.run(self._received(images), self.indices, served)

    def trace(
        self,
        images: Tensor,
        wanted: Wanted,
        seeds: Sequence[int],
        mode: AbstractContextManager[Any] | None = None,
    ) -> Trace:
        """Run the model. `seeds` fixes each row's noise, and `mode` surrounds the pass."""
        layout = self.layout
        to_latent = not wanted.output and (wanted.watch is None or wanted.latents or wanted.layers)
        if not layout.latents and (wanted.latents or wanted.layers or to_latent):
            raise AlmaError(
                "The model calls no submodule that could be tapped, as with TorchScript. "
                'Use objective="output" or "auto", or give the model unscripted.'
            )
        latents = layout.latents if wanted.latents or to_latent else ()
        layers = self.layers(wanted.output) if wanted.layers else ()
        layers = layers if wanted.depths is None else tuple(layers[d] for d in wanted.depths)
        kept: dict[str, Tensor] = {}

        def keep(tap: Tap, returned: Any) -> None:
            tensor = returns.first_tensor(returned)
            if tensor is not None:
                kept[tap.name] = tap.rows(
                    tensor.clone() if tap.overwritten else tensor, len(images)
                )
            if to_latent and all(latent.name in kept for latent in latents):
                raise EncoderFinished

        self.ledger.charge(images, wanted.share)
        output = returned = None
        served = wanted.served and self.model.is_served
        seen: list[Tensor] = []
        watch = wanted.watch and wanted.watch(
            self.model.module, seen, not (wanted.output or to_latent)
        )
        with self.noise(seeds), ExitStack() as surrounding:
            received = self._received(images)
            surrounding.enter_context(mode or nullcontext())
            with (
                tapping((*layers, *latents), keep),
                suppress(EncoderFinished),
                watch or nullcontext(),
            ):
                if served and (latents or layers or watch):  # which only its PyTorch form has
                    self.model.run(received, self.indices)
                output, returned = self.model.run(received, self.indices, served)
            if missing := [tap.name for tap in (*layers, *latents) if tap.name not in kept]:
                raise AlmaError(
                    f"The model calls {missing[0]!r} for some inputs and not for others. Name "
                    "modules that always run, with Autoencoder(model, layers=..., latent=...)."
                )
            codes, taps = (tuple(kept[tap.name] for tap in part) for part in (latents, layers))
            ends = (codes or tuple(seen)) if output is None else (output,)
            trace = Trace(
                images,
                received,
                ends,
                codes,
                taps,
                returned,
                (),
                tuple(seen),
                wanted.ends_in_readings,
            )
            return replace(trace, readings=wanted.read(trace)) if wanted.read else trace

    def reconstruct(self, images: Tensor, seeds: Sequence[int]) -> Tensor:
        with torch.no_grad(), self.noise(seeds):
            return self.run(images, served=True)[0]

    def layers(self, with_decoder: bool = True) -> tuple[Tap, ...]:
        layers = self.layout.layers
        return layers if with_decoder else layers[: self.layout.encoder_depth]

    def noise(self, seeds: Sequence[int]) -> AbstractContextManager[Any]:
        return SeededNoise(seeds, self.device) if self.random else nullcontext()

    def guesses(self) -> list[str]:
        """Say in sentences what was assumed about the model."""
        model, layout = self.model, self.layout
        found = list(model.about.notes)
        if model.value_range is None:
            found.append("The data is raw; eps and damage are in the units that it was read in.")
        else:
            low, high = model.value_range
            found.append(f"The model reads and writes values from {low:g} to {high:g}.")
        if model.output_path:
            path = returns.describe(model.output_path)
            found.append(f"The reconstruction was guessed to be entry {path} of what it returns.")
        if layout.latents:
            names = ", ".join(tap.name for tap in layout.latents[:4])
            more = f" and {len(layout.latents) - 4} more" if len(layout.latents) > 4 else ""
            verb = "is" if model.hints.latent else "was guessed to be"
            found.append(f"The latent {verb} the output of {names}{more}.")
        if not model.is_closed:
            found.append(f"It ran in evaluation mode, with {len(layout.layers)} layers tapped.")
        if self.random:
            found.append("It draws random numbers; clean and attacked passes share their draws.")
        if self.encoder_only:
            found.append("The search used the encoder alone; damage is scored through the decoder.")
        return found

    def _received(self, images: Tensor) -> Tensor:
        return images if self.through is None else self.through(images)

    def _find_crop(self, row: Tensor) -> tuple[int | None, list[ModuleCall]]:
        """Return a side at which the model runs the same operations, and its calls at full size."""
        sides = crop_sides(row.shape)
        if not sides:
            return None, []
        with Operations() as whole:
            calls = self._probe(row, first_seed=0)[0]
        for side in sides:
            part = centre(row, side)
            with tolerating(AlmaError), Operations() as cropped:
                self._probe(part, first_seed=0)
                if cropped.names == whole.names:
                    return side, calls
        return None, []

    def _probe(self, rows: Tensor, first_seed: int) -> tuple[list[ModuleCall], Tensor | None]:
        latent = self.model.hints.latent
        # A decoder that is only for scoring may take minutes (diffusion), so it is left out.
        stop_after = latent[-1] if latent and self.model.hints.encoder_only else None
        noise, output = SeededNoise(range(first_seed, first_seed + len(rows)), self.device), None
        try:
            with watching(self.model.module, stop_after) as calls, torch.no_grad(), noise:
                output = self.run(rows)[0]
        except EncoderFinished:
            pass
        except Exception as error:
            if isinstance(error, AlmaError) or is_out_of_memory(error):
                raise
            raise AlmaError(
                f"The model failed on a batch of shape {tuple(rows.shape)} ({first_line(error)}). "
                "Give it inputs of the size and channels it was built for (--size, --channels)."
            ) from error
        self.draws = noise.draws or self.draws
        return calls, output

    def _look_for_noise(self, rows: Tensor, first: Tensor) -> None:
        """Find out whether two probes differed by noise that PyTorch did not draw."""

        def repeats(first_seed: int) -> bool:
            again = self._probe(rows, first_seed)[1]
            return again is not None and agree(first, again)

        self.repeatable = repeats(0)
        if not self.draws and not (self.repeatable and repeats(1)):
            self.draws = ["a generator outside PyTorch"]


@contextmanager
def tapping(
    taps: Sequence[Tap], visit: Callable[[Tap, Any], Any], before: bool = False
) -> Iterator[None]:
    """Call `visit` with what each tapped call returns, or `before` it with (args, kwargs).

    What `visit` returns takes the place of that.
    """
    calls, counts = {(tap.module, tap.call): tap for tap in taps}, Counter[nn.Module]()

    def hook(module: nn.Module, args: Any, last: Any) -> Any:
        counts[module] += 1
        tap = calls.get((module, counts[module]))
        return None if tap is None else visit(tap, (args, last) if before else last)

    with ExitStack() as hooks:
        for module in {tap.module for tap in taps}:
            early = partial(module.register_forward_pre_hook, with_kwargs=True)
            hooks.enter_context(early(hook) if before else module.register_forward_hook(hook))
        yield


@contextmanager
def traced(
    model: Autoencoder, sample: Tensor, encoder_only: bool = False, through: Step | None = None
) -> Iterator[Tracer]:
    """Yield a `Tracer` for inputs like `sample`, with `model` frozen in evaluation mode.

    The model's state is restored afterwards, also after an error.
    """
    with borrowed(model.module, model.placement()[0] or sample.device) as settle:
        tracer = Tracer(model, sample, encoder_only, through)
        settle()
        yield tracer
