"""Attack first, and spend proof time on what is left."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from alma.problem.goals.goal import Goal
from alma.problem.incident_problem import IncidentProblem
from alma.problem.scores import Scores
from alma.progress import Progress, part_of, silent
from alma.proofs.incidents import IncidentBounds
from alma.proofs.proof_options import Proving
from alma.proofs.proof_results import Proof, Shares
from alma.proofs.prover import Prover
from alma.proofs.refusals import Refusal, refusal
from alma.proofs.threat_boxes import covering
from alma.rows import marked
from alma.search.attack import Attack, Find
from alma.search.outcome import Outcome

METHOD = "proof"
"""The method of an input whose worst change came from the proof's splitting."""
_ROWS_AT_ONCE, _FEW_ROWS = 128, 8
"""Each of them may hold as many boxes as it has splits, and as its categories have combinations."""


def run_proof(attack: Attack, options: Proving, progress: Progress = silent) -> Proof:
    goal, home = attack.problem.goal, attack.samples.device
    prover, inputs = _prover_for(attack, options), range(len(attack.samples))
    parts, attacked = [], []
    for outcome in settled(prover, attack, inputs, progress):
        parts.append(outcome.scores.map(lambda values: values.to(home)))
        attacked.append(outcome.examples.attacked.to(home))
    scores = Scores.joined(parts)
    assert scores.proved is not None and scores.bound is not None
    listed: Any = [each for batch in attacked for each in batch] if attack.samples.mixed else []
    already = goal.met(scores.clean_score)
    return Proof(
        broken=already | goal.met(scores.score),
        proved=scores.proved,
        bound=scores.bound,
        adversarial=listed if attack.samples.mixed else torch.cat(attacked),
        score=scores.score,
        clean_score=scores.clean_score,
        already=already,
    )


def prover_or_refusal(attack: Attack, options: Proving) -> tuple[Prover | None, str]:
    """Return the prover that an audit asks for, or why the audit goes on without one."""
    try:
        return _prover_for(attack, options) if options.prove else None, ""
    except Refusal as refused:
        return None, refused.cause


def _prover_for(attack: Attack, options: Proving) -> Prover:
    if attack.settings.universal:
        raise refusal("the attack is universal", "Leave that out: a proof covers it too.")
    problem, samples = attack.problem, attack.samples.for_model
    if isinstance(problem, IncidentProblem) and problem.goal.rule.span is None:
        raise refusal("the alarm rule is a function", "Give it as 3/5, or as mean:3.")
    if samples.mixed:
        raise refusal("the pictures differ in size", "Give one size for all, such as --size 28.")
    batch = min(attack.batches.size, len(attack.samples))
    sample = samples.probe().to(attack.device)
    prover = Prover(problem, sample, batch, options)
    covering(problem.threat, sample, samples.probed)  # which may refuse too
    return prover


def settled(
    prover: Prover,
    attack: Attack,
    indices: Sequence[int],
    progress: Progress,
    find: Find | None = None,
) -> Iterator[Outcome]:
    """Yield the attack's batches, with `proved` and `bound` among their scores.

    It raises a `Refusal` if the real model contradicts a proof.
    """
    size = attack.batches.size
    for first in range(0, len(indices), size):
        rows = indices[first : first + size]
        part = part_of(progress, first / len(indices), len(rows) / len(indices))
        for outcome in attack.run(rows, part_of(part, 0, 0.3), find):
            # A batch that was halved, for lack of memory, leaves the bar to its last part.
            is_last = outcome.indices[-1] == rows[-1]
            yield _settle(prover, attack, outcome, part_of(part, 0.3, 0.7) if is_last else silent)
        part(1)


def counted_proofs(goal: Goal, scores: Scores) -> tuple[int | None, Shares | None]:
    """Return how many inputs are proved, and the shares that are broken, proved and open."""
    if scores.proved is None:
        return None, None
    counted = ~goal.met(scores.clean_score)
    broken, proved = goal.met(scores.score)[counted], scores.proved[counted].bool()
    shares = (float(rows.double().mean()) for rows in (broken, proved, ~(broken | proved)))
    return int(proved.sum()), Shares(*shares) if counted.any() else None


def _settle(prover: Prover, attack: Attack, outcome: Outcome, progress: Progress) -> Outcome:
    threat, examples = attack.problem.threat, outcome.examples
    inputs, tried = examples.original, examples.attacked.clone()
    bound = torch.full((len(inputs),), prover.no_bound, dtype=torch.float64, device=inputs.device)
    left = ~_broken(attack, outcome) | prover.options.tighten
    size = 1 if attack.samples.windows else _FEW_ROWS if threat.category else _ROWS_AT_ONCE
    chunks = marked(left).split(size) if left.any() else ()
    for number, rows in enumerate(chunks, 1):
        progress((number - 1) / len(chunks))
        if isinstance(attack.problem, IncidentProblem):
            index = outcome.indices[int(rows)]
            bound[rows] = IncidentBounds(prover, attack.problem, index, inputs[rows]).peak()
            continue
        prover.confirm(examples.original[rows], examples.original_output[rows])
        prover.confirm(examples.attacked[rows], examples.attacked_output[rows])
        indices = [outcome.indices[row] for row in rows.tolist()]
        bound[rows], _, change = prover.bracket(threat, inputs[rows], indices, tried[rows])
        tried[rows] = threat.apply(inputs[rows], indices, change)
    outcome = _worse_of(attack, outcome, attack.measure(inputs, outcome.indices, tried))
    _require_within(attack, outcome, bound)
    proved = prover.proves(bound) & left & ~_broken(attack, outcome)
    return replace(outcome, scores=replace(outcome.scores, proved=proved, bound=bound))


def _require_within(attack: Attack, outcome: Outcome, bound: Tensor) -> None:
    goal, claimed = attack.problem.goal, (bound > 0) & bound.isfinite()
    for real in (outcome.scores.score, outcome.scores.clean_score, outcome.scores.noise_score):
        if (goal.gain(real, bound) > 0)[claimed].any():
            raise refusal("a real score passes its bound", "Please report this, with the model.")


def _broken(attack: Attack, outcome: Outcome) -> Tensor:
    met = attack.problem.goal.met
    return met(outcome.scores.score) | met(outcome.scores.clean_score)


def _worse_of(attack: Attack, old: Outcome, new: Outcome) -> Outcome:
    """Take each row from `new` where that is worse, unless the old one is a smallest change."""
    worse = attack.problem.goal.gain(new.scores.score, old.scores.score) > 0
    worse &= (new.examples.attacked != old.examples.attacked).reshape(len(worse), -1).any(1)
    if attack.problem.threat.smallest:
        worse &= ~_broken(attack, old)
    return old.with_rows(worse, new, METHOD)
