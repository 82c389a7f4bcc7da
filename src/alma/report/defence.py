"""The before-and-after page of a defence."""

from pathlib import Path

from alma.report import cases, charts
from alma.report.page import render
from alma.results import DefenceSummary, wording
from alma.store import files as storage
from alma.store import run_store as runs


def defence_page(folder: Path) -> str:
    summary = runs.read_result(folder / runs.SUMMARY_FILE, DefenceSummary)
    in_levels = wording.counts_in_levels(summary.origin, summary.pictures)
    stored = storage.read_tensors(folder / runs.EXAMPLES_FILE)
    sides = [
        {key.partition(".")[2]: value for key, value in stored.items() if key.startswith(side)}
        for side in ("before", "after")
    ]
    fresh = [
        row for row in (summary.fresh, *summary.other_attacks) if row.name == summary.fresh.name
    ]
    lines = [
        charts.Line("without the defence", {row.eps: row.before for row in fresh}, charts.ATTACK),
        charts.Line(
            "with the defence", {row.eps: row.after for row in fresh}, charts.ENCODER, "s-"
        ),
    ]
    return render(
        "defence.html",
        summary=summary,
        origin=summary.origin,
        budget=lambda eps: wording.budget(eps, in_levels),
        doubts=wording.doubts(summary.results, in_levels),
        curve=charts.embedded(charts.damage_against_eps(lines, in_levels)),
        examples=[
            [cases.panels(side, row, summary.pictures) for side in sides]
            for row in range(len(sides[0]["original"]))
        ],
    )
