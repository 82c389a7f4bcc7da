"""Choose the few inputs on which an audit assigns blame."""

import math
from collections.abc import Sequence

from alma.blame.attribution import MOST_NATURAL, blame
from alma.blame.blame_results import Blame
from alma.errors import first_line, is_out_of_memory
from alma.model.crops import centre
from alma.problem.scores import Scores
from alma.rows import evenly_spaced
from alma.search.attack import Attack, Deltas

_VALUES = 2**17


def blamed(
    attack: Attack, scores: Scores, deltas: Deltas, count: int, side: int | None
) -> tuple[tuple[Blame, ...], str]:
    """Return the layers, and a note on what limits them or on why there are none.

    So many inputs are followed, as crops of that `side` or else whole.
    """
    if attack.problem.tracer.model.is_closed:
        return _none("The model can only be asked, and its layers cannot be seen")
    if not attack.problem.tracer.layers():
        return _none("The model calls no submodule that can be tapped, as with TorchScript")
    attack, scores, deltas = attack.attacked_passes(scores, deltas, count)
    moved = scores.index[scores.damage != 0].tolist()
    if not moved:
        return _none("The attack did not change the output")
    chosen, others = _chosen(attack, moved, count)
    try:
        clean = attack.inputs(chosen)
        attacked = attack.problem.threat.apply(clean, chosen, deltas(chosen))
        clean, attacked, natural = (
            centre(x, side) for x in (clean, attacked, attack.inputs(others))
        )
        found = blame(attack.problem.tracer, clean, attacked, chosen, natural)
    except Exception as error:
        # The attack is finished and scored. A model that rejects a changed input must not cost it.
        if is_out_of_memory(error):
            return _none("Following two inputs through every layer ran out of memory")
        return _none(f"The model could not be followed through its layers ({first_line(error)})")
    if not found:
        return _none("The inputs show no natural variation to set the attack against")
    note = f"To save time, only the central {side}×{side} pixels were followed." if side else ""
    return tuple(found), note


def _chosen(attack: Attack, moved: list[int], count: int) -> tuple[list[int], list[int]]:
    """Return inputs to follow, and others to compare with. The batch size plays no part."""
    samples = attack.samples
    shape = samples.shape_of(moved[0])
    alike: Sequence[int] = range(len(samples))
    if samples.mixed:
        alike, moved = (
            [i for i in part if samples.shape_of(i) == shape] for part in (alike, moved)
        )
    fitting = _VALUES // math.prod(shape)
    others = evenly_spaced(len(alike), max(4, min(MOST_NATURAL, 2 * fitting)))
    return [moved[i] for i in evenly_spaced(len(moved), count)], [alike[i] for i in others]


def _none(reason: str) -> tuple[tuple[Blame, ...], str]:
    return (), f"{reason}, so there is no layer to name."
