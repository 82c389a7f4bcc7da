"""Complete a threat from the files that it names, and from what the data says of itself."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma.data import Samples
from alma.data.image.pixels import decode
from alma.data.samples import fit
from alma.errors import AlmaError, tolerating
from alma.loading.factories import find, names_a_factory
from alma.loading.feasible_rows import with_row_rules
from alma.model import Autoencoder
from alma.problem.threats.eps import parse_number
from alma.problem.threats.threat import Threat


@dataclass(frozen=True)
class Mask:
    """A tolerance for pictures of any size: black may not change, and white may change by eps."""

    picture: Tensor

    def __call__(self, batch: Tensor, indices: Sequence[int] | None) -> Tensor:
        if batch.ndim != 4:
            raise AlmaError("A mask fits only pictures. For a table, use tolerance in --columns.")
        layers = torch.cat([self.picture, (self.picture == 0).float()], 1)
        share, frozen = fit(layers, (batch.shape[2], batch.shape[3]))[0]
        return share.where(frozen == 0, 0)  # resizing must not thaw a region's edge


def with_files_read(options: dict[str, Any]) -> tuple[dict[str, Any], list[Path]]:
    """Read a mask, and import the functions, that the threat's keywords name."""
    options, tolerance, files = dict(options), options.get("tolerance"), []
    if isinstance(tolerance, str | os.PathLike) and not _is_number(tolerance):
        files = [Path(tolerance).expanduser()]
        if not files[0].is_file():
            raise AlmaError(f"tolerance is {str(tolerance)!r}. Give a number, or a mask's file.")
        options["tolerance"] = Mask(decode(files[0]).mean(1, keepdim=True))
    if isinstance(through := options.get("through"), str) and ".py:" in through:
        parts = map(str.strip, through.split(","))
        options["through"] = [find(part) if names_a_factory(part) else part for part in parts]
    return options, files


def _is_number(text: Any) -> bool:
    with tolerating(AlmaError):
        parse_number(text)
        return True
    return False


def threat_for(threat: Threat, model: Autoencoder, samples: Samples, layout: str | None) -> Threat:
    threat = _with_limits(threat, samples)
    for shape in {(*samples.shape[:-2], *size) for size in samples.sizes} or [samples.shape]:
        threat.check((len(samples), *shape))
    if threat.max_changed:
        threat = replace(threat, column_axis=window_axis(threat, model, samples, layout))
    if threat.has_row_rules:
        threat = with_row_rules(threat, samples, window_axis(threat, model, samples, layout))
    if threat.eps > 0 and not threat.is_ball and not _can_move(threat, samples):
        raise AlmaError(
            f"No value can move at eps {threat.eps:g}: each has a tolerance of 0, bounds that hold "
            "it, or an increment larger than its budget. Give a larger eps, or looser limits."
        )
    return threat


def _with_limits(threat: Threat, samples: Samples) -> Threat:
    """Add the limits that a table's columns set, or a sound's full scale."""
    if samples.table is None and samples.limits:
        if threat.norm == "linf" and threat.tolerance is None and 1 < threat.eps < math.inf:
            raise AlmaError(
                f"An L∞ eps of {threat.eps:g} exceeds a sound's full scale, which is 1. "
                f"For steps of a 16-bit file, give {threat.eps:g}/32768."
            )
        full_scale = samples.limits["bounds"]
        sides = (side.clamp(*full_scale) for side in threat.bounds or full_scale)
        return replace(threat, bounds=tuple(sides))
    for name in samples.limits:
        if getattr(threat, name) is not None:
            heading = "direction" if name == "only" else name
            raise AlmaError(f"--columns gives each column's {heading} already. Give it only there.")
    return replace(threat, **samples.limits)


def _can_move(threat: Threat, samples: Samples) -> bool:
    first = 0
    for chunk in samples.chunks():
        region = threat.around(chunk.double(), range(first, first := first + len(chunk)))
        if region.can_move:
            return True
    return False


def window_axis(
    threat: Threat, model: Autoencoder, samples: Samples, layout: str | None
) -> int | None:
    """Tell a window's columns from its time: by the layout, the first layer, or the limits."""
    if threat.column_axis is not None or len(samples.shape) != 2 or samples.sample_rate:
        return threat.column_axis
    if samples.table:
        return samples.table.column_axis
    if model.hints.row:
        return 2 - model.hints.row[0]
    if layout in ("ntc", "nct"):
        return layout.index("c") - 1
    for limit in (threat.tolerance, threat.increment, *(threat.bounds or ())):
        sides = (1, 1, *getattr(limit, "shape", ()))[-2:]
        if (sides[0] == 1) != (sides[1] == 1):
            return int(sides[0] == 1)
    weight = next((p for p in model.module.parameters() if p.ndim > 1), torch.empty(0, 0))
    if samples.shape[0] == samples.shape[1]:
        return int(weight.ndim != 3)  # a 1-D convolution has its channels first
    return int(weight.shape[1] != samples.shape[0])
