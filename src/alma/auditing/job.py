"""What a run is asked to do, and what identifies it."""

import math
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from alma import __version__
from alma.auditing.call import Call
from alma.auditing.reporter import Reporter
from alma.auditing.store.contents import RUN_FILE
from alma.auditing.store.run_store import Claim, RunStore
from alma.auditing.summary import Origin
from alma.data import Samples
from alma.data.image.copies import copy_names
from alma.errors import AlmaError
from alma.model import Autoencoder, Tracer, traced
from alma.model.feeding import has_rows
from alma.model.fingerprints import behaviour_of, code_digest, digest_of, plain_form, rounding_of
from alma.model.restore import seeded
from alma.model.served import Served
from alma.paper.conditioning.measured import Conditioning
from alma.paper.conditioning.profile import profile
from alma.problem.goals.alarms import Alarm
from alma.problem.goals.damage import Damage
from alma.problem.goals.goal import Goal
from alma.problem.goals.words import GoalWords
from alma.problem.incident_problem import IncidentProblem
from alma.problem.problem import Problem
from alma.problem.threats.fingerprint import rule_digest
from alma.problem.threats.threat import Threat
from alma.problem.threats.through import passage
from alma.progress import Progress, silent
from alma.proofs.proof_options import Proving
from alma.search.attack import Attack
from alma.search.batch_size import BatchSize
from alma.search.incidents.incident_attack import IncidentAttack
from alma.search.settings import EFFORTS, Settings
from alma.search.time_plan import TimePlan
from alma.search.workers import Workers

PROVED_NETWORK = "proved network"
"""In an audit's identity: a digest of the graph that its proofs are of, or None without any."""
RULE = "rule of the threat"
TRANSFER = "model to transfer from"


@dataclass(frozen=True)
class Labels:
    """How the user named things."""

    model: str = ""
    data: str = "data given in Python"
    command: str = ""


@dataclass(frozen=True)
class Job:
    model: Autoencoder
    samples: Samples
    threats: tuple[Threat, ...]
    """One for each eps, and otherwise alike."""
    settings: Settings
    reporter: Reporter
    call: Call
    goal: Goal = field(default_factory=Damage)
    export_png: bool = False
    proving: Proving = field(default_factory=Proving)
    labels: Labels = field(default_factory=Labels)
    workers: Workers = field(default_factory=Workers)
    column_axis: int | None = None
    """Of a window, for the report: the axis that is not time."""
    plan: TimePlan | None = None
    """The steps and the sample, where a time or a baseline has decided them."""
    is_part: bool = False
    """Whether it is one of a defence's audits, whose own duration would tell the user nothing."""
    transfer_from: Autoencoder | None = None
    """A similar model with a gradient, for a search by queries."""
    normal: Samples | None = None
    """A detector's normal data."""
    begun: float = field(default_factory=time.monotonic)

    @property
    def seconds_left(self) -> float:
        return (self.settings.time or math.inf) - (time.monotonic() - self.begun)

    @property
    def search_harder(self) -> str:
        """The advice of a check that wants more steps."""
        settings = self.settings
        if settings.time or (self.is_part and settings.steps):
            return "Raise --time."
        if settings.queries:
            return "Raise --queries."
        if not settings.steps and settings.budget < max(EFFORTS.values()):
            return "Raise --effort."
        # A defence's --steps are those of its training.
        return "Audit the defended model with more --steps." if self.is_part else "Raise --steps."

    @property
    def can_be_universal(self) -> bool:
        """Whether one change could suit all the inputs."""
        return not (self.samples.windows or self.threats[0].has_row_rules)

    @property
    def has_psnr(self) -> bool:
        """Whether the outputs are reconstructions of values from 0 to 1."""
        return self.samples.bounded and not self.model.hints.returns_score

    @property
    def data_notes(self) -> tuple[str, ...]:
        return tuple(map(self.reporter.sentence, self.samples.notes))

    @property
    def losses(self) -> tuple[str, ...]:
        return tuple(self.reporter.sentence(note) for note in self.samples.notes if note.is_caution)

    @property
    def budgets(self) -> list[float]:
        return [threat.eps for threat in self.threats]

    def claim(self, overwrite: bool) -> Claim:
        files = self.samples.files, self.model.about.files
        return Claim(overwrite, *files, DEFAULTS, rounding_of(self.model), self.reporter.warn)

    @cached_property
    def copy_names(self) -> list[str]:
        return copy_names(self.samples)

    @contextmanager
    def traced(self) -> Iterator[Tracer]:
        how = self.settings.encoder_only, passage(self.threats[0].through)
        probe = self.samples.for_model.probe()
        with ExitStack() as held:
            tracer = held.enter_context(traced(self.model, probe, *how))
            held.enter_context(self.goal.frozen(tracer.device))
            if self.transfer_from is not None:
                source = traced(self.transfer_from, probe, *how)
                tracer.transfer_from = held.enter_context(source)
            yield tracer

    def attack(self, tracer: Tracer, number: int = 0) -> Attack:
        samples, goal, threat = self.samples, self.goal, self.threats[number]
        settings = replace(self.settings, steps=self.plan.steps) if self.plan else self.settings
        sample = self.plan.inputs if self.plan else None
        if samples.windows is None:
            return Attack(Problem(tracer, goal, threat), samples, settings, sample)
        assert isinstance(goal, Alarm)
        size = BatchSize.suited_to(tracer, samples.windows, settings.batch_size).size
        problem = IncidentProblem(tracer, goal, threat, samples.incidents, size)
        return IncidentAttack(problem, samples, settings, sample)

    def conditioning(
        self, tracer: Tracer, progress: Progress = silent, weights: bool = True, halves: bool = True
    ) -> Conditioning:
        estimator, cap = self.settings.estimator, self.settings.kappa_cap
        samples = self.samples.for_model
        work = partial(
            profile, tracer, samples.take([0]), estimator, cap, progress, weights, halves
        )
        return BatchSize.whole(tracer, samples, 1).retrying(work)

    @contextmanager
    def claimed(
        self, tracer: Tracer, folder: Path, kind: str, overwrite: bool, *groups: Any, **more: Any
    ) -> Iterator[RunStore]:
        """Hold `folder` for this job. The batch size, device and workers may differ on resuming."""
        store = RunStore(folder, self.workers.rank)

        def take() -> None:
            identity = {
                "model": digest_of(self.model),
                "data": self.samples.digest(),
                "eps": self.budgets,
                "choice of PNG export": self.export_png,
                **self._options(),
                **self._rule(),
                **{k: v for group in groups for k, v in options_of(group).items()},
                **more,
            }
            if self.transfer_from is not None:
                identity[TRANSFER] = digest_of(self.transfer_from)
            if self.settings.steps or self.settings.time:  # effort then means nothing
                del identity["effort"]
            behaviour = behaviour_of(tracer, self.samples.for_model.take([0]))
            code = code_digest(self.model, self.goal, self.threats[0])
            run = {"kind": kind, "identity": identity, **behaviour, "code": code}
            defaults = {k: v for group in groups for k, v in options_of(type(group)).items()}
            claim = replace(self.claim(overwrite), defaults=DEFAULTS | defaults)
            held.enter_context(store.claimed(run, claim))

        with ExitStack() as held:
            self.workers.from_leader(take)
            if not store.has(RUN_FILE):
                raise AlmaError(
                    f"This worker cannot see {folder}. Put --out on a shared file system."
                )
            yield store

    def origin(self, tracer: Tracer) -> Origin:
        options, device = self._options() | options_of(self.proving), tracer.device
        source = (self.model.about.source or {}).get("source")
        versions = {"alma": __version__, "torch": str(torch.__version__)}
        return Origin(
            model=self.labels.model or source or type(self.model.module).__name__,
            data=self.labels.data,
            command=self.labels.command or str(self.call),
            settings=options | {"steps": self.plan.steps if self.plan else self.settings.budget},
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            versions=versions | {"python": platform.python_version()},
            guesses=(*tracer.guesses(), *self.goal.notes),
            data_notes=self.data_notes,
            losses=self.losses,
            goal=GoalWords.of(self.goal),
            call=self.call,
            conditional=any(map(has_rows, self.model.arguments.values())),
            from_picture_files=self.samples.are_pictures and bool(self.samples.path_of(0)),
            is_trainable=not isinstance(self.model.module, Served),
            returns_score=self.model.hints.returns_score,
        )

    def question(self) -> dict[str, Any]:
        """Return what is asked of which inputs, whatever the model and the eps."""
        options = self._options() | self._rule() | options_of(self.proving)
        return {"data": self.samples.digest(), **options}

    def _rule(self) -> dict[str, dict[str, str]]:
        """Return what a threat of the user's own does at each eps."""
        if type(self.threats[0]) is Threat:
            return {}
        device = self.model.placement()[0] or self.samples.device
        with seeded(0, device):
            return {RULE: {repr(t.eps): rule_digest(t, self.samples, device) for t in self.threats}}

    def _options(self) -> dict[str, Any]:
        threat, given = self.threats[0], vars(self.goal).items()
        described = vars(Goal).keys() - {"threshold"}
        goal = {k: plain_form(v) for k, v in given if k[0] != "_" and k not in described}
        named = {"goal": self.goal.name, "threat": type(threat).__name__, **goal}
        return named | options_of(threat, without=("eps", "bounded")) | options_of(self.settings)


def options_of(group: Any, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return what decides a result: a dataclass's values, or for the class itself its defaults."""
    names = (f.name for f in fields(group) if f.compare and f.name not in without)
    values = {name: getattr(group, name, MISSING) for name in names}
    prefix = getattr(group, "PREFIX", "")
    return {prefix + name: plain_form(v) for name, v in values.items() if v is not MISSING}


DEFAULTS = {"goal": "damage", "threat": "Threat"} | options_of(Threat) | options_of(Settings)
DEFAULTS |= options_of(Proving)
