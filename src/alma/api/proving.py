"""The public function that bounds a small model from both sides."""

from typing import Any, Unpack

from alma.api.bar import own_or_bar
from alma.api.jobs import DATA_KEYWORDS, cautions, job_for, warn
from alma.api.keywords import ProveKeywords
from alma.data import DataOptions
from alma.loading.named_goals import Question
from alma.model.restore import one_at_a_time
from alma.option_groups import takes
from alma.problem.goals.goal import Goal
from alma.problem.threats.eps import DEFAULT_EPS, parse_number
from alma.problem.threats.threat import Threat
from alma.progress import Progress
from alma.proofs.proof_options import Proving
from alma.proofs.proof_results import Proof
from alma.proofs.proof_run import run_proof
from alma.search.settings import Settings


@one_at_a_time()
@takes(DataOptions, *DATA_KEYWORDS)
@takes(Settings, "effort", "steps", "seed", "batch_size")
@takes(Threat)
@takes(Question, "threshold", "error", "normal", "alarm")
@takes(Proving, "splits", "tighten")
def prove(
    model: Any,
    data: Any,
    eps: float | str = DEFAULT_EPS,
    *,
    goal: Goal | str | None = None,
    threat: type[Threat] = Threat,
    progress: Progress | None = None,
    **options: Unpack[ProveKeywords],
) -> Proof:
    """Break each input with an attack, or prove that no legal change can, or leave it open.

    It is for small networks of linear layers, convolutions, BatchNorm, sums, products, pooling,
    LSTM, GRU and the usual activations. Any other model gets an `AlmaError` that names the
    operation.

    Args:
        model, data, eps: See `attack`.
        goal: `Hide`, `FalseAlarm`, or `Damage` with a threshold.
        threat: A subclass is refused. A proof for the plain threat covers any that allows less.
        progress: Called with the share of the work that is done.
    """
    asked = {"goal": goal, "threat": threat, "prove": True}
    job = job_for(model, data, parse_number(eps), {**options, **asked})
    warn(cautions(job))
    with own_or_bar(progress, "Proving") as report, job.traced() as tracer:
        return run_proof(job.attack(tracer), job.proving, report)
