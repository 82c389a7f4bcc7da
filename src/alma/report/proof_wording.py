"""An audit's proofs in plain words, for the terminal and the report alike."""

from dataclasses import astuple

from alma.auditing.gate_wording import budget
from alma.auditing.summary import Summary
from alma.text import percent


def sentence(summary: Summary) -> str:
    result = summary.headline
    is_deployed = not summary.origin.is_trainable
    noun = summary.candidates if summary.series else "inputs"
    left = result.candidates - (result.proved or 0) - (result.succeeded or 0)
    return (
        f"At {budget(summary, result.eps)}, {result.proved:,} of {result.candidates:,} {noun} are "
        "proved: no legal change takes any of those across the threshold. "
        + "That is of the graph in float32, and not of a quantised build. " * is_deployed
        + (f"For {left:,}, the question is open; more --splits may settle it." if left else "")
    ).strip()


def table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    rows = []
    for result in sorted(summary.results, key=lambda result: result.eps):
        assert result.shares
        shares = astuple(result.shares)
        cells = (f"{round(share * result.candidates):,} ({percent(share)})" for share in shares)
        rows.append([budget(summary, result.eps), *cells])
    return ["eps", "Broken", "Proved", "Open"], rows
