"""Set an audit beside an earlier one that asked the same question of the same inputs."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma.auditing.intervals import paired_change
from alma.auditing.job import DEFAULTS, PROVED_NETWORK, RULE, TRANSFER, Job
from alma.auditing.listing import squared_errors
from alma.auditing.other_incidents import episodes, moved_over
from alma.auditing.rulings import Baseline, Change
from alma.auditing.store import contents, files
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.summary import Summary
from alma.data.image import similarity
from alma.data.table.incidents import as_incidents
from alma.errors import AlmaError
from alma.problem.goals.built_in import BUILT_IN
from alma.problem.goals.goal import Goal
from alma.problem.scores import Scores
from alma.search.attack import Deltas
from alma.search.settings import EFFORTS, Settings
from alma.search.time_plan import TimePlan
from alma.serialising import to_plain

_MAY_DIFFER = {
    "model",
    PROVED_NETWORK,
    RULE,
    TRANSFER,
    "eps",
    "choice of PNG export",
    "seed",
    "precision",
    "effort",
    "time",
}
_OTHER_INPUTS = (
    "its inputs differ. Give the same data, with the same --size, --limit, --crops, --columns "
    "and --forecast"
)


@dataclass(frozen=True)
class Finished:
    """An audit's folder, opened for reading."""

    store: RunStore
    summary: Summary
    identity: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Finished":
        store = RunStore(folder)
        if (record := store.record())["kind"] != "audit":
            raise AlmaError(
                f"{folder} comes from `alma {record['kind']}`. Give the folder of an audit."
            )
        summary = (
            files.read_result(folder / contents.SUMMARY_FILE, Summary)
            if store.has(contents.SUMMARY_FILE)
            else None
        )
        if summary is None or summary.unfinished:
            raise AlmaError(
                f"The run in {folder} is unfinished. Repeat its command to continue it."
            )
        return cls(store, summary, record["identity"] | _planned(summary.plan))

    def plan(self) -> TimePlan:
        """Return the steps and the sample that a run must take over, to be compared with this."""
        steps, images = _question(self.identity)["steps"], self.summary.headline.images
        return self.summary.plan or TimePlan(steps, images, images)

    def digest(self) -> str:
        """Return what tells this run's changes from another's."""
        found = hashlib.sha256()
        for result in self.summary.results:
            for _, changes in self.shards(result.eps).in_order():
                found.update(changes.contiguous().numpy().tobytes())
        return found.hexdigest()

    def require_a_search(self) -> None:
        if self.summary.is_replay:
            raise AlmaError(
                f"{self.store.folder} is a replay, which says nothing of its model's worst case. "
                "Give the folder of an audit."
            )

    def other_spans(self, job: Job) -> np.ndarray | None:
        """Return its incidents' spans of windows, if its model's alarms gave others than these."""
        series = self.summary.series
        if not (series and series.spans and job.samples.windows):
            return None
        spans = np.array(series.spans)[:, :2]
        return None if np.array_equal(spans, job.samples.incidents.own) else spans

    def changes(self, job: Job, eps: float) -> Deltas:
        """Return a function that reads its changes of any of the job's inputs."""
        shards, spans = self.shards(eps), self.other_spans(job)
        if job.settings.universal:
            return shards.perturbations
        own = shards.finder()
        return own if spans is None else moved_over(job.samples, spans, own)

    def number_of(self, eps: float) -> int | None:
        alike = (math.isclose(result.eps, eps, rel_tol=1e-6) for result in self.summary.results)
        return next((number for number, same in enumerate(alike) if same), None)

    def shards(self, eps: float) -> Shards:
        number = self.number_of(eps)
        assert number is not None
        return Shards(self.store, number)

    def scores(self, eps: float) -> Scores:
        shards = self.shards(eps)
        if len(shards.indices()) != self.summary.results[shards.number].images:
            raise AlmaError(
                f"{self.store.folder / 'perturbations'} has lost files. Copy the whole folder, or "
                "repeat the command that made it."
            )
        return shards.scores()


def _planned(plan: TimePlan | None) -> dict[str, Any]:
    """Return a plan as entries of an identity."""
    if plan is None:
        return {}
    return {"steps": plan.steps, "plan": None, "sample": plan.inputs if plan.is_sample else None}


def difference(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    """Name what makes two runs' figures incomparable, or return "".

    The search's options count too, since a weaker search would look like a tougher model.
    """
    there, here = _question(theirs), _question(ours)
    for name in dict.fromkeys(["goal", "data", *here, *there]):
        if there.get(name) != here.get(name):
            if name == "data":
                return _OTHER_INPUTS
            values = ("not set" if s.get(name) is None else s[name] for s in (there, here))
            return "its {} is {}, against {}. Give both the same".format(name, *values)
    rules = theirs.get(RULE, {}), ours.get(RULE, {})
    if any(rules[0][eps] != rules[1][eps] for eps in rules[0].keys() & rules[1].keys()):
        return "its threat allows other changes. Give both the same"
    return ""


def _question(identity: Mapping[str, Any]) -> dict[str, Any]:
    asked = to_plain(DEFAULTS | dict(identity))
    asked["steps"] = asked["steps"] or EFFORTS.get(asked["effort"])
    if BUILT_IN.get(asked["goal"], Goal).stops_at_threshold:
        asked.pop("threshold")  # a detector's threshold is trained with it
    return {name: value for name, value in asked.items() if name not in _MAY_DIFFER}


def opened_for(job: Job, folder: Path, out: Path | None) -> tuple[Finished, Job]:
    """Open a baseline, or refuse it before any work is done. A job with no steps takes its plan."""
    if out is not None and folder.resolve() == out.resolve():
        raise AlmaError(f"{folder} is the baseline, and would be replaced. Choose another --out.")
    earlier = Finished.open(folder)
    earlier.require_a_search()
    has_own_steps = job.settings.steps or job.settings.effort != Settings.effort
    if job.settings.time or (earlier.summary.plan and not has_own_steps):
        job = replace(job, plan=earlier.plan())
    question = on_its_incidents(job, earlier).question()
    found = difference(earlier.identity, question | _planned(job.plan))
    if not found and earlier.other_spans(job) is not None and job.plan:
        if job.plan.is_sample:
            found = "it attacked a sample of other incidents. Give both more time, or --group"
        job = replace(
            job, plan=replace(job.plan, inputs=len(job.samples), available=len(job.samples))
        )
    if not found and (absent := [eps for eps in job.budgets if earlier.number_of(eps) is None]):
        held = ",".join(f"{result.eps:.7g}" for result in earlier.summary.results)
        found = f"it has no result at eps {absent[0]:.7g}. Give --eps {held}"
    if found:
        raise AlmaError(f"The baseline {folder} cannot be compared with this run: {found}.")
    for eps in job.budgets:
        earlier.scores(eps)
    return earlier, job


def on_its_incidents(job: Job, earlier: Finished) -> Job:
    """Take over an earlier run's incidents, where its own model's alarms decided them."""
    series, windows = earlier.summary.series, job.samples.windows
    if not (series and series.spans and windows):
        return job
    spans = np.array(series.spans)
    if spans.max() >= len(windows):  # other data, which is refused next
        return job
    samples = as_incidents(windows, spans[:, :2], spans[:, 2:])
    return replace(job, samples=replace(samples, files=job.samples.files))


def beside(job: Job, store: RunStore, earlier: Finished) -> Baseline:
    changes: list[Change] = []
    for number, eps in enumerate(job.budgets):
        pair = earlier.scores(eps), Shards(store, number).scores()
        changes += _changes(job, earlier, eps, pair)
    changes = list({(c.figure, c.eps): c for c in changes}.values())  # the clean figure once
    changes.sort(key=lambda change: -1 if change.eps is None else change.eps)
    folder, model = str(earlier.store.folder), earlier.summary.origin.model
    return Baseline(folder, model, tuple(changes), tuple(_notes(job, earlier)))


def _changes(job: Job, earlier: Finished, eps: float, pair: tuple[Scores, ...]) -> Iterator[Change]:
    goal = job.goal
    if goal.threshold is not None:
        goals = (
            earlier.summary.origin.goal,
            replace(earlier.summary.origin.goal, threshold=goal.threshold),
        )
        sides = list(zip(goals, pair, strict=True))
        open_to = [~words.met(s.clean_score) for words, s in sides]
        past = [words.met(s.score) for words, s in sides]
        won = [could & did for could, did in zip(open_to, past, strict=True)]
        if (spans := earlier.other_spans(job)) is not None:
            open_to, won = _by_episode(episodes(job.samples.incidents, spans), open_to, won)
        yield _change("count that crosses the threshold", "", eps, _counted(won), 1)
        if goal.stops_at_threshold:  # a detector's quality is its verdicts, not a small error
            yield _change(f"count of {earlier.summary.candidates}", "", None, _counted(open_to), -1)
            return
    if not job.threats[0].smallest:  # which stops each input at the threshold
        scores = [side.score for side in pair]
        yield _change(f"mean {goal.quantity}", goal.unit, eps, scores, goal.sign)
    if job.model.hints.returns_score:
        return
    errors = [squared_errors(job, side.index, side.clean_error) for side in pair]
    if job.samples.bounded:
        yield _change("clean PSNR", "dB", None, [_as_psnr(side) for side in errors], -1)
    else:
        yield _change("clean mean squared error", "", None, errors, 1)


def _by_episode(
    numbers: tuple[np.ndarray, ...], raised: list[Tensor], hidden: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Tell for each model and episode whether it raises an alarm, and whether all are hidden."""
    count = max(int(own.max()) for own in numbers) + 1

    def any_of(own: np.ndarray, flags: Tensor) -> Tensor:
        return torch.from_numpy(np.bincount(own, flags.numpy(), count) > 0)

    caught = [any_of(own, flags) for own, flags in zip(numbers, raised, strict=True)]
    sides = zip(numbers, caught, raised, hidden, strict=True)
    return caught, [has & ~any_of(own, was & ~is_hid) for own, has, was, is_hid in sides]


def _counted(flags: list[Tensor]) -> list[Tensor]:
    """Return values whose mean is the count."""
    return [side.double() * len(side) for side in flags]


def _as_psnr(errors: Tensor) -> Tensor:
    """Return values whose mean is the PSNR of the mean error, and which vary as that PSNR does."""
    mean = float(errors.mean().clamp(min=1e-20))
    return similarity.psnr(mean) - 10 / math.log(10) * (errors - errors.mean()) / mean


def _change(figure: str, unit: str, eps: float | None, pair: list[Tensor], sign: int) -> Change:
    before, now = pair
    most = len(now) if figure.startswith("count") else math.inf
    worse = paired_change(now, before, most)
    ends = sorted((sign * worse.low, sign * worse.high))
    means = float(before.mean()), float(now.mean())
    return Change(figure, unit, eps, *means, sign * worse.value + 0.0, *ends)


def _notes(job: Job, finished: Finished) -> Iterator[str]:
    earlier = finished.summary
    if not earlier.trusted:
        yield "The baseline failed its own checks, so its figures may be understated."
    if finished.other_spans(job) is not None:
        yield "Each model has its own incidents. Those that share rows are counted as one here."
    elif earlier.series and earlier.series.spans and job.call.function == "replay":
        yield "The incidents are that run’s. Alarms that only this model raises were not attacked."
    if (theirs := earlier.origin.goal.threshold) != job.goal.threshold:
        yield f"Each model is judged at its own threshold. The baseline’s is {theirs:g}."
