"""The checks on a verdict. They read the stored scores, the race's record and the rivals."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from alma.problem.scores import Scores
from alma.search.attack import Attack
from alma.search.best import CLEAR_LEAD
from alma.search.check_results import Check, Point
from alma.search.fidelity import unexplained
from alma.search.proposers import ACROSS
from alma.search.record import Record, Standing
from alma.search.rivals import Rivals, tries

_NONE_TO_ATTACK = (
    "Every input starts on the attacker's side of the threshold, so nothing was tested. Check the "
    "threshold. To hide alarms, give inputs that raise one; to forge them, inputs that do not."
)
MIXES_ROWS = (
    "The model's output for one input depends on the others in its batch. If the rows are steps "
    "in time, give --window. If it is served one input at a time, say so with --option batch=1, "
    "or alma.Autoencoder(model, batch=1)."
)
_SETTLING = 40
"""The steps from which the `converged` check allows a late gain of the whole `CLEAR_LEAD`. A
shorter search has less time to gain at its end, so it is allowed proportionally less."""
_FEWEST_STEPS = 4
"""The `converged` check judges the last third of the steps, which is empty with fewer than this."""
_MOST_NAMED = 3


def checks_of(
    attack: Attack,
    scores: Scores,
    methods: Sequence[str],
    record: Record,
    rivals: Rivals | None,
    smaller: Scores | None,
    harder: str,
) -> tuple[Check, ...]:
    """`scores` are all inputs', and `smaller` the same at the audit's next smaller eps, if any.

    `harder` is the advice on how to search for longer.
    """
    problem, finite = attack.problem, _finite(scores.damage + scores.score)
    if problem.threat.allows_nothing or not finite.passed:
        return (finite,)
    if problem.goal.threshold is not None and problem.goal.met(scores.clean_score).all():
        return finite, Check("has_inputs", False, _NONE_TO_ATTACK)
    against, noise = _Against(attack), scores.under_noise()
    checks = [finite, _reconstructs(attack, scores)]
    if not attack.by_queries:
        checks.append(_gradient(attack, record))
        checks.append(_switches(attack, record, rivals.record if rivals else None, methods, harder))
    checks.append(against.beats("beats_noise", "Random noise", noise, scores))
    if problem.tracer.depends_on_batch:
        checks.append(Check("independent", False, MIXES_ROWS))
    own = scores.of_inputs(rivals.sample if rivals else [])
    if smaller is not None:
        checks.append(against.matches("grows_with_eps", "A smaller eps", smaller, scores))
    elif rivals and rivals.ladder:
        half = rivals.ladder[max(rivals.ladder)]
        checks.append(against.beats("grows_with_eps", "Half the eps", half, own))
    if rivals and rivals.no_gradient:
        search = f"A search of {tries(attack.settings)} tries with no gradient"
        checks.append(against.matches("gradient_free", search, rivals.no_gradient, own))
    elif record.tries:
        checks.append(_gradient_free(record))
    checks.append(_converged(record, harder))
    if rivals and rivals.default:
        search, remedy = "A short default attack", " Use the default settings for a verdict."
        checks.append(against.matches("default_attack", search, rivals.default, own, remedy))
    return tuple(checks)


def point_at(eps: float, scores: Scores) -> Point:
    figures = scores.damage, scores.noise_damage, scores.score, scores.noise_score
    return Point(eps, *(float(values.mean()) for values in figures))


def _finite(damage: Tensor) -> Check:
    bad = int((~damage.isfinite()).sum())
    detail = f"The model returned NaN or infinity for {bad} of {len(damage)} inputs."
    return Check("finite", not bad, detail if bad else "The model's outputs were all finite.")


def _reconstructs(attack: Attack, scores: Scores) -> Check:
    """Catch missing weights or a wrong range: a model that ignores its input looks robust."""
    if attack.problem.tracer.model.hints.returns_score:
        return _tells_inputs_apart(scores)
    left = unexplained(attack, scores)
    if left is None:
        return Check("reconstructs", True, "Not judged: most of these inputs raise an alarm.")
    if left <= 1 and (doubt := attack.problem.tracer.model.about.range_doubt):
        return Check("reconstructs", False, doubt)
    if left <= 1:
        return Check("reconstructs", True, "Its outputs resemble its inputs.")
    detail = (
        "The model reconstructs these inputs worse than one constant value would. "
        "Check its weights, value range and normalisation."
    )
    return Check("reconstructs", False, detail)


def _tells_inputs_apart(scores: Scores) -> Check:
    seen = torch.cat([scores.clean_score, scores.score, scores.noise_score])
    if seen.min() < seen.max():
        return Check("reconstructs", True, "Its score varies with its input.")
    detail = "The model gives every input the same score. Check its weights and the data's scaling."
    return Check("reconstructs", False, detail)


def _gradient(attack: Attack, record: Record) -> Check:
    blockers = [b for b in attack.blockers(record) if b.kind != "random"]
    left = [b for b in blockers if not b.repaired and b.kind != "opaque"]
    opaque = [blocker for blocker in blockers if blocker.kind == "opaque"]
    if not attack.problem.tracer.repeatable:
        detail = (
            "The model has a source of noise that cannot be seeded, so the damage mixes the "
            "attack's effect with that noise. Draw from PyTorch's generator instead."
        )
        return Check("gradient", False, detail)
    if left:
        remedy = "Turn repairs on." if not attack.settings.repairs else "Supply a surrogate for it."
        return Check("gradient", False, f"The search was blind: {left[0]}. {remedy}")
    if opaque:
        detail = f"The worst case may hide in an opaque part of the model: {opaque[0]}."
        return Check("gradient", False, f"{detail} Supply a surrogate for it.")
    if blockers:
        places = "one place" if len(blockers) == 1 else f"{len(blockers)} places"
        return Check("gradient", True, f"The gradient dies in {places}, and was repaired there.")
    return Check("gradient", True, "Nothing blocks the gradient.")


def _switches(
    attack: Attack, record: Record, of_default: Record | None, methods: Sequence[str], harder: str
) -> Check:
    """`of_default` is the record of a default attack that ran as a rival."""
    if not attack.search.can_explore:
        return Check("switches", True, "A search through the encoder alone does not look for any.")
    seen = of_default or record
    counts, said = Counter(seen.reachable), []
    for name, count in counts.most_common(_MOST_NAMED):
        if attack.settings.universal:
            said.append(f"There is a switch within reach at {name}.")
        else:
            said.append(
                f"{count:,} of {seen.inputs:,} inputs can be pushed over the switch at {name}."
            )
    if len(counts) > _MOST_NAMED:
        said.append(f"{len(counts) - _MOST_NAMED} more switches can be reached.")
    if not attack.search.explores and (counts or seen.unexplored):
        said.append("The chosen method leaves the switches unexplored. Use the default settings.")
        return Check("switches", False, " ".join(said))
    won = sum(method.startswith(ACROSS) for method in methods)
    if won or (counts and not attack.settings.universal):
        said.append(f"The far sides were searched, and hold the worst case for {won:,}.")
    if seen.unexplored:
        first = seen.unexplored[0]
        said.append(f"The steps did not suffice for every switch, and {first} stayed unexplored.")
        return Check("switches", False, " ".join([*said, harder]))
    nothing = "No switch that could rival the damage was found within reach."
    return Check("switches", True, " ".join(said) or nothing)


def _gradient_free(record: Record) -> Check:
    passed, gained = _gained(record.polished, record.final, CLEAR_LEAD)
    detail = f"After the last step, {record.tries} tries with no gradient {gained}."
    return Check("gradient_free", passed, detail)


def _converged(record: Record, harder: str) -> Check:
    if not record.inputs:
        detail = "An earlier release stored these attacks, with no record of their search."
        return Check("converged", False, f"{detail} Repeat it with --overwrite.")
    if record.final.wins == record.inputs:
        return Check("converged", True, "Every input has crossed the threshold.")
    if record.steps < _FEWEST_STEPS:
        detail = f"It takes {_FEWEST_STEPS} steps or more to show that a search has settled."
        return Check("converged", False, f"{detail} {harder}")
    allowed = CLEAR_LEAD * min(record.steps / _SETTLING, 1)
    passed, gained = _gained(record.early, record.climbed, allowed)
    detail = f"The last third of the {'queries' if record.queries else 'final climb'} {gained}."
    return Check("converged", passed, detail if passed else f"{detail} {harder}")


def _gained(before: Standing, after: Standing, allowed: float) -> tuple[bool, str]:
    """Say whether no more than an `allowed` share was gained, and what was."""
    more = after.wins - before.wins
    if more > max(allowed * after.wins, 1):
        return False, f"took {more:,} more inputs across the threshold"
    share = (after.gain - before.gain) / (abs(after.gain) or 1)
    return share <= allowed, f"added {100 * share:.1f} % of the attacker’s gain"


class _Against:
    """Sets another search's scores against the attack's own, for the same inputs."""

    def __init__(self, attack: Attack) -> None:
        self._problem = attack.problem

    def matches(self, name: str, what: str, rival: Scores, own: Scores, remedy: str = "") -> Check:
        passed = self._gain(rival) <= self._gain(own) + CLEAR_LEAD * abs(self._gain(own))
        passed = passed and self._wins(rival) <= self._wins(own)
        return Check(name, passed, self._worded(what, rival, own) + ("" if passed else remedy))

    def beats(self, name: str, what: str, rival: Scores, own: Scores) -> Check:
        """Check that the attack does strictly better than `rival`, where that is to be expected.

        That is only for plain damage within an eps ball. A count, a score that bottoms out or a
        further limit may rightly give a tie, and then `matches` decides.
        """
        problem = self._problem
        free = problem.threat.is_ball and problem.threat.through is None and not problem.stops
        if not (free and problem.goal.is_damage):
            return self.matches(name, what, rival, own)
        return Check(name, self._gain(own) > self._gain(rival), self._worded(what, rival, own))

    def _gain(self, scores: Scores) -> float:
        problem, clean = self._problem, scores.clean_score
        gains = problem.merit(scores)
        return float((gains[~problem.goal.met(clean)] if problem.stops else gains).mean())

    def _worded(self, what: str, rival: Scores, own: Scores) -> str:
        if not self._problem.stops and self._wins(rival) <= self._wins(own):
            theirs, ours = (float(scores.score.mean()) for scores in (rival, own))
            return f"{what} reached {theirs:.3g}, against the attack's {ours:.3g}."
        theirs, ours = self._wins(rival), self._wins(own)
        return f"{what} succeeded on {theirs:,} inputs, against the attack's {ours:,}."

    def _wins(self, scores: Scores) -> int:
        won = self._problem.goal.succeeded(scores.score, scores.clean_score)
        return 0 if won is None else int(won.sum())
