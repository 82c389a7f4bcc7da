"""Attacked images as PNG files that are within budget when read back."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from alma.atomic import write_bytes
from alma.auditing.job import Job
from alma.auditing.store.shards import Shards
from alma.data import Samples
from alma.data.image.copies import png_of
from alma.data.image.pixels import decode
from alma.errors import AlmaError
from alma.problem.threats.limits import tolerance_for
from alma.problem.threats.threat import Threat
from alma.rows import row_norm, spread
from alma.search.attack import Attack
from alma.search.outcome import Outcome


def can_hold(eps: float) -> bool:
    """Whether an 8-bit file can hold any change within `eps`."""
    return eps * 255 + 1e-6 >= 1


def in_whole_levels(threat: Threat) -> Threat:
    """Return the threat whose results an 8-bit file holds exactly."""
    whole = can_hold(threat.eps) and threat.increment is None
    return replace(threat, increment=1 / 255) if whole else threat


@dataclass(frozen=True)
class OpaqueOnly:
    """A tolerance that also freezes each pixel that is not opaque, so that a copy can keep it."""

    samples: Samples = field(compare=False)
    own: Any
    """The user's tolerance."""

    def __call__(self, batch: Tensor, indices: Sequence[int] | None) -> Tensor:
        tolerance = tolerance_for(self.own, batch, indices).clone()
        for row, index in enumerate(indices or ()):
            source = self.samples.source_of(index)
            if source is not None and source.with_alpha is not None:
                opaque = torch.from_numpy(source.with_alpha[..., -1] == 1)
                if opaque.shape == batch.shape[2:]:  # which a crop for examining the model is not
                    tolerance[row] *= opaque.to(tolerance)
        return tolerance


def for_copies(threat: Threat, samples: Samples) -> Threat:
    """Return the threat whose results a copy of each picture's file holds exactly."""
    for index in samples.transparent:
        source = samples.source_of(index)
        if source and source.with_alpha is not None and not (source.with_alpha[..., -1] == 1).any():
            raise AlmaError(
                f"{samples.name(index)} has no opaque pixel, and a copy may change no other. "
                "Save it with an opaque subject or with no transparency, or leave it out."
            )
    if samples.transparent:
        threat = replace(threat, tolerance=OpaqueOnly(samples, threat.tolerance))
    return in_whole_levels(threat)


def names(job: Job, number: int, indices: Sequence[int]) -> list[str]:
    """Name the files of the originals, and then those of their attacked forms; or the copies."""
    if job.samples.own_size:
        return [f"copies/{number:02}/{job.copy_names[index]}" for index in indices]
    stems = [f"{i:06}-{PurePosixPath(job.samples.name(i)).stem[:60]}" for i in indices]
    return [
        f"png/{number:02}-{side}/{stem}.png" for side in ("original", "attacked") for stem in stems
    ]


def export(job: Job, attack: Attack, outcome: Outcome, shards: Shards) -> Tensor:
    """Write each original and its attacked form, and return the damage measured on the files.

    The originals are written too, because resized ones lie between the 8-bit levels.
    """
    clean, indices = outcome.examples.original, outcome.indices
    if job.samples.own_size:
        for index, name, attacked in zip(
            indices, names(job, shards.number, indices), outcome.examples.attacked, strict=True
        ):
            write_bytes(shards.store.output(name), png_of(attacked, job.samples.source_of(index)))
        return outcome.scores.damage.clone()
    levels = (clean * 255).round()
    threat, delta = attack.problem.threat, outcome.examples.change
    if threat.is_ball:
        change = _whole_levels(delta * 255, threat)
    else:
        change = (
            in_whole_levels(threat).apply(levels / 255, indices, delta) * 255
        ).round() - levels
    images = torch.cat([levels, (levels + change).clamp(0, 255)]).byte().cpu()
    paths = [shards.store.output(name) for name in names(job, shards.number, indices)]
    for path, image in zip(paths, images, strict=True):
        content = io.BytesIO()
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(content, "PNG")
        write_bytes(path, content.getvalue())
    original, attacked = torch.cat([decode(path) for path in paths]).to(clean).chunk(2)
    return attack.measure(original, indices, attacked).scores.damage


def _whole_levels(change: Tensor, threat: Threat) -> Tensor:
    budget = threat.eps * 255
    if threat.norm == "linf":
        most = math.floor(budget + 1e-6)
        return change.round().clamp(-most, most)
    # Rounding can lengthen the change or erase it, so find the largest scale that still fits.
    low, high = change.new_zeros(len(change)), change.new_full((len(change),), 8.0)
    for _ in range(16):
        middle = (low + high) / 2
        fits = row_norm((change * spread(middle, change)).round()) <= budget
        low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
    return (change * spread(low, change)).round()
