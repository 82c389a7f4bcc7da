"""Go over every input once more, for the switches it can reach and the blockers it meets."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from alma.results import Check
from alma.rows import marked
from alma.search.attack import Attack, Deltas
from alma.search.far_sides import ACROSS

_MOST_NAMED = 3
_HELD_VALUES = 2**24


def switch_check(
    attack: Attack, holding: Callable[[Sequence[int]], Deltas], methods: Sequence[str]
) -> Check:
    """Afterwards `attack.blockers` are those of all the inputs, whoever attacked them."""
    if not attack.can_explore:
        return Check("switches", True, "A search through the encoder alone does not look for any.")
    counts, total = _pushed_over(attack, holding), len(attack.scored)
    said = [
        f"{count:,} of {total:,} inputs can be pushed over the switch at {name}."
        for name, count in counts.most_common(_MOST_NAMED)
    ]
    if len(counts) > _MOST_NAMED:
        said.append(f"{len(counts) - _MOST_NAMED} more switches can be reached.")
    if not counts:
        said.append("No switch that could rival the damage was found within reach.")
    elif not attack.explores:
        said.append("The chosen method leaves the far side unexplored. Use the default settings.")
        return Check("switches", False, " ".join(said))
    won = sum(method.startswith(ACROSS) for method in methods)
    if counts and not attack.settings.universal:
        said.append(f"The far side was searched, and holds the worst case for {won:,}.")
    left = [route[0].gate.name for route in attack.explorer.pilot.left_out if len(route) == 1]
    if left:
        said.append(f"{len(left)} weaker switches stayed unexplored, the first at {left[0]}.")
    return Check("switches", not (left and won), " ".join(said))


def _pushed_over(attack: Attack, holding: Callable[[Sequence[int]], Deltas]) -> Counter[str]:
    explorer, counts = attack.explorer, Counter[str]()
    explorer.met = dict.fromkeys(explorer.pilot.blockers)
    diagnoses = attack.explores and attack.search.diagnosis.may_differ
    if not (explorer.pilot.routes or diagnoses):
        return counts

    def visit(indices: list[int]) -> dict[str, int]:
        batch = attack.search.batch(attack.inputs(indices), indices)
        over: dict[str, Tensor] = {}
        never = torch.ones(len(indices), dtype=torch.bool, device=attack.device)
        for route, crossing in explorer.crossings(batch):
            name, never = route[-1].gate.name, never & ~crossing.over
            over[name] = over.get(name, crossing.over) | crossing.over
            if diagnoses and crossing.over.any():
                rows = marked(crossing.over)
                explorer.suited(batch.select(rows), crossing.delta[rows])
        if diagnoses:
            explorer.suited(batch, torch.zeros_like(batch.inputs))
        if diagnoses and never.any():  # the others may lie on a switch, where noise proves nothing
            rows = marked(never)
            found = deltas(indices).to(attack.device).clamp(*batch.region.box)
            explorer.suited(batch.select(rows), found[rows])
        return {name: int(marks.sum()) for name, marks in over.items() if marks.any()}

    each = max(_HELD_VALUES // attack.samples.values_each, 1)
    for first in range(0, len(attack.scored), each):
        part = attack.scored[first : first + each]
        deltas = holding(part)
        for found in attack.batches.over(part, visit):
            counts.update(found)
    return Counter(dict(sorted(counts.items())))
