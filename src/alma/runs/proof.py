"""Attack first, and spend proof time on what is left."""

from dataclasses import replace

import torch
from torch import Tensor

from alma.analysis.proofs.prover import Prover, Proving
from alma.analysis.proofs.refusals import refusal
from alma.problem import Outcome
from alma.progress import Progress, silent
from alma.results.proof import Proof
from alma.rows import spread
from alma.runs.job import Job
from alma.search.attack import Attack, joined

METHOD = "proof"
"""The method of an input whose worst change came from the proof's splitting."""


def prover_for(attack: Attack, options: Proving) -> Prover:
    """Return a prover for the attack's model and goal at any eps, or raise an `AlmaError`."""
    if attack.settings.universal:
        raise refusal("the attack is universal", "Leave that out: a proof covers it too.")
    if attack.samples.mixed:
        raise refusal("the pictures differ in size", "Give one size for all, such as --size 28.")
    return Prover(attack.problem, attack.samples.probe().to(attack.device), options)


def settle(prover: Prover, attack: Attack, outcome: Outcome) -> tuple[Outcome, dict[str, Tensor]]:
    """Return the batch with any worse change that the proof found, and its `proved` and `bound`.

    It raises an `AlmaError` if the real model contradicts the proof on this batch.
    """
    goal, threat = attack.problem.goal, attack.problem.threat
    inputs, attacked = outcome.tensors["original"], outcome.tensors["attacked"]
    trivial = torch.inf if goal.higher_is_worse else 0.0
    bound = torch.full((len(inputs),), trivial, dtype=torch.float64, device=inputs.device)
    left = ~_broken(attack, outcome) | prover.options.tighten
    if left.any():
        for side in ("original", "attacked"):
            prover.confirm(outcome.tensors[side][left], outcome.tensors[f"{side}_output"][left])
        indices = [index for index, on in zip(outcome.indices, left.tolist(), strict=True) if on]
        bound[left], change = prover.bracket(threat, inputs[left], indices, attacked[left])
        tried = attacked.clone()
        tried[left] = threat.apply(inputs[left], indices, change)
        outcome = _worse_of(attack, outcome, attack.measure(inputs, outcome.indices, tried))
    proved = prover.proves(bound) & left
    for name in ("score", "clean_score", "noise_score"):
        if (goal.sign * (outcome.scores[name] - bound) > 0).any():
            raise refusal("a real score passes its bound", "Please report this, with the model.")
    return outcome, {"proved": proved & ~_broken(attack, outcome), "bound": bound}


def run_proof(job: Job, options: Proving, progress: Progress = silent) -> Proof:
    parts, count = [], len(job.samples)
    with job.traced() as tracer:
        attack = job.attack(tracer)
        prover = prover_for(attack, options)
        for attacked in attack.run(range(count)):
            outcome, tensors = settle(prover, attack, attacked)
            tensors |= {name: outcome.scores[name] for name in ("score", "clean_score")}
            tensors["already"] = attack.problem.goal.met(tensors["clean_score"])
            tensors["adversarial"] = outcome.tensors["attacked"]
            tensors["broken"] = _broken(attack, outcome)
            parts.append({name: value.to(job.samples.device) for name, value in tensors.items()})
            progress((outcome.indices[-1] + 1) / count)
    return Proof(**joined(parts))


def _broken(attack: Attack, outcome: Outcome) -> Tensor:
    met = attack.problem.goal.met
    return met(outcome.scores["score"]) | met(outcome.scores["clean_score"])


def _worse_of(attack: Attack, old: Outcome, new: Outcome) -> Outcome:
    """Take each row from `new` where that is worse, unless the old one is a smallest change."""
    worse = attack.problem.goal.gain(new.scores["score"], old.scores["score"]) > 0
    if attack.problem.threat.smallest:
        worse &= ~_broken(attack, old)

    def mixed(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, Tensor]:
        return {k: torch.where(spread(worse, v), after[k], v) for k, v in before.items()}

    methods = [
        METHOD if on else name for name, on in zip(old.methods, worse.tolist(), strict=False)
    ]
    tensors, scores = mixed(old.tensors, new.tensors), mixed(old.scores, new.scores)
    return replace(old, tensors=tensors, scores=scores, methods=methods)
