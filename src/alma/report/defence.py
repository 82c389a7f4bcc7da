"""The before-and-after page of a defence."""

from alma.report import cases, charts
from alma.report.page import render
from alma.results import DefenceSummary, defence_wording
from alma.results.next_step import after_defence
from alma.store import contents, files
from alma.store.run_store import RunStore


def defence_page(store: RunStore, summary: DefenceSummary) -> str:
    stored = files.read_tensors(store.folder / contents.EXAMPLES_FILE)
    sides = [
        {key.partition(".")[2]: value for key, value in stored.items() if key.startswith(side)}
        for side in ("before", "after")
    ]
    fresh = [r for r in (summary.fresh, *summary.other_attacks) if r.name == summary.fresh.name]
    lines = [
        charts.Line("without the defence", {r.eps: r.before for r in fresh}, charts.ATTACK),
        charts.Line("with the defence", {r.eps: r.after for r in fresh}, charts.ENCODER, "s-"),
    ]
    rows = range(len(sides[0]["original"]))
    shown = [[cases.panels(side, row, summary.pictures) for side in sides] for row in rows]
    curve = charts.embedded(charts.against_eps(summary, lines))
    return render(
        "defence.html",
        summary,
        said=defence_wording,
        step=after_defence(summary),
        curve=curve,
        examples=shown,
    )
