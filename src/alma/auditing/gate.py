"""The limits that decide an audit's exit code."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from alma.auditing.gate_wording import against_baseline, budget, too_little_explained
from alma.auditing.intervals import highest_mean, highest_share
from alma.auditing.job import Job
from alma.auditing.rulings import OVER_THE_LIMIT, UNTRUSTED, Ruling
from alma.auditing.summary import BudgetResult, Summary
from alma.errors import AlmaError
from alma.text import apart


@dataclass(frozen=True)
class Gate:
    fail_above: Annotated[
        float | None,
        "Exit with 3 above this mean score; with a threshold, above this share of inputs that "
        "cross it. Any gate exits with 4 if the measurement is in doubt.",
    ] = None
    min_psnr: Annotated[float | None, "Exit with 3 if the clean PSNR, in dB, is below this."] = None
    min_proved: Annotated[
        float | None, "With --prove: exit with 3 if a smaller share of the inputs is proved."
    ] = None
    baseline: Annotated[Path | None, "An earlier audit's folder, to set this run beside."] = None
    fail_worse: Annotated[
        float | None, "Exit with 3 if worse than the baseline by more than this share, as 0.05."
    ] = None

    def __post_init__(self) -> None:
        for name, limit in self._limits().items():
            if math.isnan(limit):
                raise AlmaError(f"--{name} is NaN. Give the limit that you accept.")
        if self.fail_worse is not None and self.baseline is None:
            raise AlmaError("--fail-worse needs a run to compare with. Add --baseline RUN.")
        if not 0 <= (self.min_proved or 0) <= 1:
            raise AlmaError(f"--min-proved is {self.min_proved:g}. Give a share from 0 to 1.")
        if (self.fail_worse or 0) < 0:
            raise AlmaError(f"--fail-worse is {self.fail_worse:g}. Give a share, such as 0.05.")

    def _limits(self) -> dict[str, float]:
        given = {"fail-above": self.fail_above, "min-psnr": self.min_psnr}
        given |= {"min-proved": self.min_proved, "fail-worse": self.fail_worse}
        return {name: limit for name, limit in given.items() if limit is not None}

    def check(self, job: Job) -> None:
        """Refuse a limit that means nothing for this goal or this data."""
        goal, most = job.goal, self.fail_above
        if self.min_psnr is not None and not job.has_psnr:
            raise AlmaError(
                "--min-psnr needs reconstructions of values from 0 to 1. To gate on clean "
                "quality, give --baseline RUN --fail-worse 0.05 in its place."
            )
        if self.min_proved is not None and not job.proving.prove:
            raise AlmaError("--min-proved needs a proof. Add --prove.")
        if most is not None and goal.threshold is not None and not 0 <= most <= 1:
            raise AlmaError(
                f"--fail-above is {most:g}. With a threshold, it limits the share of the inputs "
                "that cross it. Give a share from 0 to 1, such as 0.05."
            )
        if most is not None and goal.threshold is None and not goal.higher_is_worse:
            raise AlmaError(
                f"--fail-above does not apply, because a lower {goal.quantity} is worse. Give the "
                "least that you accept as --threshold, and as --fail-above the share of the "
                "inputs, from 0 to 1, that may fall to it."
            )

    def rulings(self, summary: Summary) -> tuple[Ruling, ...]:
        if not self._limits():
            return tuple(_on_an_empty_measurement(summary))
        if summary.unfinished:
            return (Ruling(UNTRUSTED, "The run is unfinished, and so passes no gate."),)
        return (
            *self._on_figures(summary),
            *self._on_a_sample(summary),
            *_on_the_measurement(summary),
        )

    def _on_a_sample(self, summary: Summary) -> Iterator[Ruling]:
        """A sample passes a limit only where all the inputs very likely would."""
        if self.fail_above is None or not (summary.plan and summary.plan.is_sample):
            return
        highest = [_highest_figure(result, summary.plan.available) for result in summary.results]
        if max(highest) > self.fail_above:
            limit = f"--fail-above {self.fail_above:g}"
            doubt = f"The sample is too small to show that all the inputs meet {limit}."
            yield Ruling(UNTRUSTED, f"{doubt} Raise --time.")

    def _on_figures(self, summary: Summary) -> Iterator[Ruling]:
        # Each test is written so that NaN fails it.
        if self.fail_above is not None:
            each = [_on_score(summary, result, self.fail_above) for result in summary.results]
            yield from _failed_or_largest(summary, each)
        if self.min_proved is not None:
            each = [_on_proofs(summary, result, self.min_proved) for result in summary.results]
            yield from _failed_or_largest(summary, each)
        if self.min_psnr is not None:
            psnr = math.nan if summary.clean_psnr is None else summary.clean_psnr
            figure = f"The clean PSNR is {apart(psnr, self.min_psnr)} dB"
            yield _ruling(psnr >= self.min_psnr, figure, f"--min-psnr {self.min_psnr:g}", "below")
        if self.fail_worse is not None and summary.baseline:
            changes, limit = summary.baseline.changes, f"--fail-worse {self.fail_worse:g}"
            failed = [change for change in changes if not change.worse <= self.fail_worse]
            for change in failed or [max(changes, key=lambda change: change.worse)]:
                yield _ruling(not failed, against_baseline(summary, change), limit)


def _ruling(holds: bool, figure: str, limit: str, side: str = "above") -> Ruling:
    detail = f"{figure}, which {'meets' if holds else f'is {side}'} {limit}."
    return Ruling(0 if holds else OVER_THE_LIMIT, detail)


def _highest_figure(result: BudgetResult, available: int) -> float:
    if result.succeeded is not None:
        return highest_share(result.succeeded, result.candidates)
    return highest_mean(result.mean_score, result.std_score or 0, result.images, available)


def _on_score(summary: Summary, result: BudgetResult, most: float) -> Ruling:
    where, limit = f"At {budget(summary, result.eps)}", f"--fail-above {most:g}"
    if result.non_finite:
        found = f"the model returns NaN or infinity for {result.non_finite:,} inputs"
        return Ruling(OVER_THE_LIMIT, f"{where}, {found}, which no limit allows.")
    if result.succeeded is None:
        score = f"{apart(result.mean_score, most)} {summary.origin.goal.unit}".strip()
        figure = f"{where}, the mean {summary.origin.goal.quantity} is {score}"
        return _ruling(result.mean_score <= most, figure, limit)
    if not result.candidates:
        return Ruling(UNTRUSTED, f"{where}, there was no input to attack.")
    share, count = result.succeeded / result.candidates, f"{result.succeeded:,}"
    figure = f"{where}, {count} of {result.candidates:,} inputs cross the threshold"
    return _ruling(share <= most, f"{figure}, a share of {apart(share, most)}", limit)


def _on_proofs(summary: Summary, result: BudgetResult, least: float) -> Ruling:
    where, limit = f"At {budget(summary, result.eps)}", f"--min-proved {least:g}"
    if not result.candidates:
        return Ruling(UNTRUSTED, f"{where}, there was no input to prove.")
    share, count = (result.proved or 0) / result.candidates, f"{result.proved or 0:,}"
    figure = f"{where}, {count} of {result.candidates:,} inputs are proved"
    figure += ", since the proof was refused" if summary.proof_refusal else ""
    return _ruling(share >= least, f"{figure}: a share of {apart(share, least)}", limit, "below")


def _failed_or_largest(summary: Summary, each: list[Ruling]) -> list[Ruling]:
    """Keep the rulings of the budgets that fail, or else that of the largest."""
    return [r for r in each if r.code] or [each[summary.results.index(summary.headline)]]


def _on_an_empty_measurement(summary: Summary) -> Iterator[Ruling]:
    """Even with no gate, a run that measured nothing is no success."""
    if all(result.non_finite == result.images for result in summary.results):
        yield Ruling(UNTRUSTED, "Nothing was measured: every output holds NaN or infinity.")
    elif not any(result.candidates for result in summary.results):
        yield Ruling(UNTRUSTED, "Nothing was measured: there was no input to attack.")


def _on_the_measurement(summary: Summary) -> Iterator[Ruling]:
    if not summary.trusted:
        yield Ruling(UNTRUSTED, "The measurement did not pass its own checks.")
    if summary.explains_too_little:
        yield Ruling(UNTRUSTED, too_little_explained(summary))
