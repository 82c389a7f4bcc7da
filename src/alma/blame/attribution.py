"""Find the layers at which an attack's distortion grows, and confirm them by intervention."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from alma.blame.blame_results import Blame
from alma.blame.followed_passes import Followed, Passes, seeds_for
from alma.blame.natural import naturally_changed
from alma.blame.tensor_flow import INPUT, OUTPUT, Flow, FlowPoint
from alma.model import Tracer
from alma.rows import evenly_spaced, marked

MOST_INPUTS = 8
MOST_NATURAL = 16
_WEAKER = 0.25
_LEADERS = 3
_MOST_INTERVENTIONS = 24
_CLEARED = 1.05
_MOST_VALUES = 2**16

Site = tuple[str, str]
"""A module's name, and a place in or next to it."""


@dataclass(frozen=True)
class _Step:
    """The distortion at one point, and at the points that it was computed from."""

    point: FlowPoint
    kind: str
    size: float
    read: float

    @property
    def growth(self) -> float:
        return 1.0 if self.size == self.read else self.size / self.read


@torch.no_grad()
def blame(
    tracer: Tracer,
    clean: Tensor,
    attacked: Tensor,
    indices: Sequence[int],
    natural: Tensor | None = None,
) -> tuple[Blame, ...]:
    """Return the layers, most to blame first. `natural` is more clean inputs, to compare with.

    It is empty if the model has no layer to tap, the attack changed nothing, or no input varies.
    """
    changed = marked((clean != attacked).flatten(1).any(1)).tolist()
    if not tracer.layers() or not changed:
        return ()
    rows = [changed[row] for row in evenly_spaced(len(changed), MOST_INPUTS)]
    rows *= 2 if len(rows) == 1 else 1  # a batch of one loses its axis in models that squeeze
    others = clean if natural is None else natural
    clean, attacked, indices = clean[rows], attacked[rows], [indices[row] for row in rows]
    varied = naturally_changed(clean, others[evenly_spaced(len(others), MOST_NATURAL)])
    if all(torch.equal(inputs, clean) for inputs in varied):
        return ()
    # Also follow a weaker attack. A quantiser or a fast oscillation adds a bounded amount of
    # distortion, which the full attack may have outgrown by the time it reaches that layer.
    attacks = attacked, clean.lerp(attacked, _WEAKER)

    def received(inputs: Tensor) -> Tensor:
        """Apply the threat's `through` first, so that its effect is not blamed on a layer."""
        with tracer.noise(seeds_for(indices)):
            return tracer.through(inputs.to(tracer.device)) if tracer.through else inputs

    passes = Passes(tracer.direct(), received(clean), indices, [*map(received, varied)])
    ranked = _ranked(_judged(passes, [*map(received, attacks)]))
    order = sorted(one.position for one in ranked)
    return tuple(replace(one, position=order.index(one.position)) for one in ranked)


def _judged(passes: Passes, attacks: Sequence[Tensor]) -> Iterable[Blame]:
    followed = passes.follow(attacks, passes.flow.sources, _MOST_VALUES)
    steps = [_by_site(passes.flow, attack) for attack in followed]
    found = {site: _measured(site, position, steps) for position, site in enumerate(steps[0])}
    by_growth = sorted(found, key=lambda site: -found[site].growth)
    suspects = [site for site in by_growth[:_MOST_INTERVENTIONS] if found[site].growth > 1]
    points = {step.point for part in steps for site in suspects for step in part.get(site, ())}
    # An intervention needs every value. Those of all layers might not have fitted in memory.
    if any(followed[0].at[point].step > 1 for point in points):
        followed = passes.follow(attacks, points)
    # An intervention can only lower a layer's gain, so the top layers are final once each has had
    # one.
    left = _MOST_INTERVENTIONS
    for site in suspects:
        if left >= len(attacks) and found[site] in _ranked(found.values())[:_LEADERS]:
            trials = [
                (one, part[site]) for one, part in zip(followed, steps, strict=True) if site in part
            ]
            effects = [*_effects(passes, trials)]
            left, effect = left - len(effects), fmean(effects)
            found[site] = replace(found[site], effect=effect, gain=min(found[site].growth, effect))
    return found.values()


def _effects(passes: Passes, trials: list[tuple[Followed, list[_Step]]]) -> Iterator[float]:
    """Yield for each attack how many times less the output moves without this layer's growth.

    The attack with the most growth goes first. An effect near 1 acquits the layer and ends the
    trials, as happens for most side branches.
    """
    for attack, steps in sorted(trials, key=lambda trial: -max(s.growth for s in trial[1])):
        effect = passes.effect(attack, {s.point: s.read for s in steps if s.growth > 1})
        yield effect
        if effect < _CLEARED:
            return


def _by_site(flow: Flow, attack: Followed) -> dict[Site, list[_Step]]:
    sites: dict[Site, list[_Step]] = {}
    last = INPUT
    for point, size, read in _sizes(flow, attack):
        last = replace(last, place="after") if point == OUTPUT else point
        # A reshape or a change of units between modules is no suspect.
        if last.name and (last.place == "in" or size > 1.001 * read):
            sites.setdefault((last.name, last.place), []).append(
                _Step(point, last.kind, size, read)
            )
    return sites


def _sizes(flow: Flow, attack: Followed) -> Iterator[tuple[FlowPoint, float, float]]:
    sizes: dict[FlowPoint, float] = {}
    for point, sources in flow.sources.items():
        # Where branches join, the distortion has grown only if it passes that of each.
        read = max((sizes[source] for source in sources), default=0)
        size = attack.at[point].size() if point in attack.at else None
        sizes[point] = read if size is None else size
        if size is not None and read:
            yield point, size, read


def _measured(site: Site, position: int, steps: Sequence[dict[Site, list[_Step]]]) -> Blame:
    worst = [max(part[site], key=lambda step: step.growth) for part in steps if site in part]
    growth, whole = fmean(step.growth for step in worst), worst[0]
    return Blame(site[0], growth, whole.kind, site[1], position, whole.size, growth, whole.growth)


def _ranked(found: Iterable[Blame]) -> list[Blame]:
    """Sort by gain, and keep for each module the place with the most."""
    best: dict[str, Blame] = {}
    for one in sorted(found, key=lambda one: (-one.gain, one.place != "in")):
        best.setdefault(one.name, one)
    return list(best.values())
