"""Rank the models of several audits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from alma.auditing.baseline import Finished, difference
from alma.auditing.intervals import paired_change
from alma.auditing.ranked import Entry, Ranking
from alma.errors import AlmaError


class _Figure(NamedTuple):
    name: str
    value: float


class _Measured(NamedTuple):
    clean: _Figure
    attacked: _Figure
    higher_is_better: bool
    each: Tensor
    """The attacked figure, or what it follows from, for each input."""


def rank(folders: Sequence[Path]) -> Ranking:
    runs = [Finished.open(folder) for folder in folders]
    eps = _shared_eps(runs)
    measured = [_measured(run, eps) for run in runs]
    sign = -1 if measured[0].higher_is_better else 1
    pairs = [(_entry(run, found), found.each) for run, found in zip(runs, measured, strict=True)]
    pairs.sort(key=lambda pair: (not pair[0].sound, sign * pair[0].attacked))
    entries = (replace(entry, tied=_tied(each, pairs[0][1])) for entry, each in pairs)
    clean, attacked, higher_is_better, _ = measured[0]
    return Ranking(tuple(entries), eps, clean.name, attacked.name, higher_is_better)


def _shared_eps(runs: Sequence[Finished]) -> float:
    first = runs[0]
    for run in runs:
        run.require_a_search()
        if (run.summary.headline.queries is None) != (first.summary.headline.queries is None):
            raise AlmaError(
                f"Only one of {first.store.folder} and {run.store.folder} was searched by queries, "
                "and its model would look tougher for that. Give both the same --queries."
            )
        if found := difference(run.identity, first.identity):
            raise AlmaError(
                f"{run.store.folder} cannot be compared with {first.store.folder}: {found}."
            )
    sizes = (result.eps for result in first.summary.results)
    if not (shared := [eps for eps in sizes if all(r.number_of(eps) is not None for r in runs)]):
        raise AlmaError("These runs have no eps in common. Audit each with the same --eps.")
    return max(shared)


def _measured(run: Finished, eps: float) -> _Measured:
    summary, scores = run.summary, run.scores(eps)
    result, goal = summary.results[run.number_of(eps) or 0], summary.origin.goal
    if summary.pictures or summary.clean_psnr is not None:
        clean = _Figure("clean PSNR in dB", _or_nan(summary.clean_psnr))
    else:
        clean = _Figure("clean error", float(scores.clean_error.mean()))
    if goal.threshold is not None:
        already, name = goal.met(scores.clean_score), goal.phrases.held
        if goal.stops_at_threshold:
            clean = _Figure(f"{summary.candidates} with no attack", result.candidates)
        # Counted among all inputs, so that a model gains nothing by failing with no attack.
        held = ~(already | goal.met(scores.score))
        return _Measured(clean, _Figure(name, int(held.sum())), True, held.double())
    if not goal.is_damage:
        name = f"attacked {goal.quantity}" + f" in {goal.unit}" * bool(goal.unit)
        return _Measured(
            clean, _Figure(name, result.mean_score), not goal.higher_is_worse, scores.score
        )
    # By damage alone, a model that ignores its input would win.
    errors = scores.error_to_original
    if summary.clean_psnr is None:
        return _Measured(clean, _Figure("attacked error", float(errors.mean())), False, errors)
    attacked = _Figure("attacked PSNR in dB", _or_nan(result.attacked_psnr))
    return _Measured(clean, attacked, True, errors.square())


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def _entry(run: Finished, found: _Measured) -> Entry:
    summary = run.summary
    sound = summary.trusted and not summary.explains_too_little
    return Entry(
        str(run.store.folder), summary, found.clean.value, found.attacked.value, sound, False
    )


def _tied(each: Tensor, first: Tensor) -> bool:
    change = paired_change(first, each) if each.mean() else paired_change(each, first)
    return not (change.low > 0 or change.high < 0)
