"""What to do after an audit or a defence, as a command that can be pasted."""

import math
import shlex
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from alma.auditing.call import Call
from alma.auditing.gate_wording import budget
from alma.auditing.summary import Origin, Summary
from alma.defence.defence_summary import LEAST_QUIET, DefenceSummary
from alma.durations import as_option
from alma.report.wording import doubts

_GATE = ("fail_above", "min_psnr", "min_proved", "baseline", "fail_worse")
_METHOD = ("objective", "distance", "optimizer", "repairs", "encoder_only")
FOR_DEFEND = (
    *("weights", "base", "run_code", "value_range", "mean", "std", "latent", "output", "option"),
    *("size", "channels", "layout", "skip_unreadable", "columns", "window", "pixel_range"),
    *("sample_rate", "norm", "tolerance", "bounds", "increment", "max_changed", "column_axis"),
    *("through", "goal", "threshold", "crops", "device", "decimal", "error", "normal"),
    *("forecast", "stride", "group", "alarm"),
    *("labels", "only", "category", "constraints"),
)
DEMO_PHOTOGRAPHS = "photographs"
"""In the demo's folder: those that its model was trained on."""
_STANDARD, _THOROUGH = 300, 1200
"""From so many steps on, a search is as long as these efforts."""
_FEWEST_TO_DEFEND, _FEWEST_INCIDENTS = 64, 8
_TRAINING_STEPS, _SPLITS = 1000, 200
"""The defaults of a defence and of a proof."""


class Step(NamedTuple):
    reason: str
    command: str


def next_step(summary: Summary) -> Step:
    call = summary.origin.call
    if call.function == "demo" and summary.pictures:
        return _step(
            "Train a defence, and see what it gains and costs:", _of_demo(call), "defended"
        )
    if call.function == "demo":
        return Step("Audit a model of your own. This shows how:", "alma audit --help")
    if call.function == "defend":  # one of a defence's own audits
        reason = "This audit is one side of a defence’s test. Its report sets both side by side:"
        return Step(reason, shlex.join(["alma", "report", call.value("out") or "defended"]))
    if summary.is_replay:
        return Step(
            "A replay is no worst case. This searches the model itself:", _own_audit(summary)
        )
    if summary.unfinished:
        if summary.origin.settings.get("time") and summary.seconds_wanted:
            call = call.given(time=as_option(1.5 * summary.seconds_wanted + 60))
        return Step("The run is unfinished. This carries on:", str(call.without("overwrite")))
    step = _to_resolve_doubt(summary, call.without("overwrite", "json"))
    return step or _to_act(summary, call.without("overwrite", "json"))


def _of_demo(call: Call) -> Call:
    out = call.value("out") or "alma-demo"
    photographs = PurePath(out, DEMO_PHOTOGRAPHS).as_posix()
    defence = Call("defend", ("alma.demo:shown_model", photographs))
    return defence.given(size=32, serving_size=128, time="2m", out=out)


def _own_audit(summary: Summary) -> str:
    call = summary.origin.call
    eps = ",".join(str(_eps(summary, result.eps)) for result in summary.results)
    audit = replace(call, function="audit", arguments=call.arguments[1:]).given(eps=eps)
    return _step("", audit.without("overwrite", "json"), "audit").command


def after_defence(summary: DefenceSummary) -> Step:
    call = summary.origin.call.without("overwrite", "json")
    eps = _eps(summary, summary.fresh.eps)
    defended = "defended" if call.in_python else call.value("out") or "defended"
    audit = replace(call, function="audit", arguments=(defended, call.arguments[1]))
    audit = audit.only([*FOR_DEFEND, "out"]).without("base", "crops").given(eps=eps)
    if summary.served:  # the size at which the defence reads pictures by itself
        audit = audit.without("size")
    if ":q" not in str(call.value("goal")):  # an audit reads normal data only for a quantile
        audit = audit.without("normal")
    if call.has("base", "run_code"):  # its base is a defence, with a base of its own
        audit = audit.given(run_code=True)
    elif not call.in_python:
        audit = audit.given(base=summary.origin.model)
    if doubts(summary):
        reason = "Do not decide on this figure. Attack the defended model harder:"
        return _step(reason, audit.given(effort="thorough"), "thorough")
    if summary.helps and not (summary.headline.gained_little or summary.headline.nearly_undone):
        reason = "Audit the defended model, best on inputs that it was not trained on:"
        return _step(reason, audit, "audit")
    again = replace(call, function="defend").given(eps=eps)
    was_short = 0 < int(call.value("steps") or 0) < _TRAINING_STEPS
    if summary.method in ("fresh", "tune") and was_short:
        return _step(
            "The training was short. Give it its full length:", again.without("steps"), "full"
        )
    other = "fresh" if summary.method == "tune" else "tune"
    again = again.without("train", "place", "perturbations").given(method=other)
    return _step("Try the other kind of defence:", again, other)


def within_an_hour(origin: Origin) -> str:
    call = origin.call
    if call.in_python or call.function not in ("audit", "attack", "defend"):
        return 'Give time="1h" to fit it into an hour.' if call.in_python else ""
    fitted = call.without("steps", "effort", "overwrite").given(time="1h")
    return f"This fits it into an hour:\n  {_step('', fitted, '1h').command}"


def _eps(summary: Summary | DefenceSummary, eps: float) -> str | float:
    return size if "/" in (size := budget(summary, eps)) else eps


def _step(reason: str, call: Call, suffix: str) -> Step:
    """Give the new run a folder of its own, beside this one's."""
    out = PurePath(call.value("out") or "run")
    named = out.name not in ("", "..")
    beside = out.with_name(f"{out.name}-{suffix}") if named else PurePath(f"run-{suffix}")
    return Step(reason, str(call.given(out=beside.as_posix())))


def _to_resolve_doubt(summary: Summary, call: Call) -> Step | None:
    goal = summary.origin.goal
    failed = {c.name for each in summary.results for c in each.checks if not c.passed}
    ungated = call.without(*_GATE)
    if failed & {"finite", "reconstructs"} or summary.explains_too_little:
        reason = (
            "Check the model’s weights, value range and normalisation. This measures it with no "
            "attack, which is quick:"
        )
        return _step(reason, ungated.without("smallest").given(eps=0), "clean")
    if summary.is_unattacked:
        eps = "8/255" if summary.clean_psnr is not None else "0.1"
        return _step("Nothing was attacked. Give a budget:", ungated.given(eps=eps), "attacked")
    if "has_inputs" in failed and goal.opposite:
        asked = ungated.without("threshold", "normal").given(
            goal=f"{goal.opposite}:{goal.threshold}"
        )
        return _step("Check the threshold, or ask the opposite question:", asked, goal.opposite)
    if "has_inputs" in failed:
        reason = "Measure the scores with no threshold, and then choose one:"
        return _step(reason, ungated.without("threshold", "smallest"), "scores")
    if "independent" in failed:
        reason = "If the model is served one input at a time, audit it so:"
        if call.in_python:
            alone = replace(call, arguments=("alma.Autoencoder(model, batch=1)", "data"))
        else:
            alone = call.given(option=[*(call.value("option") or ()), "batch=1"])
        return _step(reason, alone, "alone")
    if failed and call.has(*_METHOD):
        return _step("Repeat it with the default attack:", ungated.without(*_METHOD), "default")
    if "gradient" in failed:
        reason = "More steps will not help. Give the search a gradient, as said above, and repeat:"
        return _step(reason, call, "again")
    return (
        _harder("Do not decide on this figure. Search harder:", summary, call) if failed else None
    )


def _harder(reason: str, summary: Summary, call: Call) -> Step:
    steps, call = _budget(summary), call.without("baseline", "fail_worse")
    if seconds := summary.origin.settings.get("time"):
        return _step(reason, call.given(time=as_option(4 * seconds)), "longer")
    if queries := summary.origin.settings.get("queries"):
        return _step(reason, call.given(queries=4 * queries), "longer")
    if steps >= _THOROUGH:
        return _step(reason, call.without("effort").given(steps=4 * steps), "longer")
    effort = "standard" if _was_short(summary) else "thorough"
    return _step(reason, call.without("steps").given(effort=effort), effort)


def _was_short(summary: Summary) -> bool:
    return _budget(summary) < _STANDARD and not summary.origin.settings.get("queries")


def _budget(summary: Summary) -> int:
    return int(summary.origin.settings["steps"])


def _to_act(summary: Summary, call: Call) -> Step:
    result, goal = summary.headline, summary.origin.goal
    found = result.amplifies if result.succeeded is None else result.succeeded > 0
    if not goal.is_damage and result.succeeded is None:
        gain = abs(result.mean_score - result.mean_clean_score)
        found = gain > 0.05 * abs(result.mean_clean_score)
    settled = result.shares is not None and not result.shares.open
    if not found and result.shares and not settled:
        splits = 4 * max(summary.origin.settings.get("splits") or 0, _SPLITS)
        return _step("Settle the inputs that are still open:", call.given(splits=splits), "splits")
    if not found and not settled and _was_short(summary):
        return _harder("A short search found little. Confirm that with a full one:", summary, call)
    if goal.steers and call.function == "audit" and summary.pictures:
        written = (
            call.given(export_png=True) if call.in_python else replace(call, function="attack")
        )
        return _step("Write the changed pictures to files:", written.without(*_GATE), "files")
    if found and (defence := _defence(summary, call)):
        return _step("Train a defence, and see what it gains and costs:", defence, "defended")
    if result.succeeded and not call.has("smallest", "universal"):
        least = call.without(*_GATE).given(smallest=True)
        return _step("Find the least change at which each input falls:", least, "smallest")
    if call.in_python:
        return _harder("To be surer of the figure, search harder:", summary, call)
    reason = "Keep this run. Once you change the model, this shows whether it got better or worse:"
    return _step(reason, call.given(baseline=call.value("out") or "run", fail_worse=0.05), "next")


def _defence(summary: Summary, call: Call) -> Call | None:
    """Return the call that defends against this attack, if there is data to train on."""
    eps = max(result.eps if result.eps < math.inf else 0 for result in summary.results)
    has_weights = any(layer.kappa != 1 for layer in summary.conditioning.layers)
    if not (eps and has_weights and summary.origin.is_trainable) or summary.origin.goal.steers:
        return None
    result, origin = summary.headline, summary.origin
    quiet = result.candidates if origin.goal.higher_is_worse else result.images - result.candidates
    if summary.series:  # of which only groups may lack normal rows between them
        has_normal = call.has("normal") or not call.has("group") or quiet > 1
        if not has_normal or result.candidates < _FEWEST_INCIDENTS:
            return None
    elif origin.goal.stops_at_threshold and quiet < LEAST_QUIET * result.images:
        return None
    defence = replace(call.only([*FOR_DEFEND, "out"]), function="defend")
    defence = defence.given(eps=_eps(summary, eps))
    if _is_quantised(summary):  # which filters barely help
        defence = defence.given(method="tune")
    can_crop = origin.from_picture_files and not (origin.conditional or call.has("tolerance"))
    if can_crop and not call.in_python:
        height, width = summary.input_shape[1:]
        size = call.value("size") or (f"{width}x{height}" if width != height else str(width))
        return defence.given(size=128 if size == "own" else size, crops=4000)
    own_size = call.value("size") == "own"
    is_enough = summary.series or summary.headline.images >= _FEWEST_TO_DEFEND
    return defence if is_enough and not own_size else None


def _is_quantised(summary: Summary) -> bool:
    """Whether the model makes discrete codes, with weights before them that can be tuned."""
    has_steps = any(blocker.kind in ("cut", "zero") for blocker in summary.headline.blockers)
    tunable = any(x.part == "encoder" and x.kappa != 1 for x in summary.conditioning.layers)
    return tunable and (has_steps or summary.origin.goal.is_share)
