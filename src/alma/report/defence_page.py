"""The before-and-after page of a defence."""

from alma import drawing
from alma.auditing.store import contents
from alma.auditing.store.run_store import RunStore
from alma.data.examples import Examples
from alma.data.kinds import kind_of_data
from alma.data.table.incident_charts import Incidents
from alma.defence.defence_summary import DefenceSummary
from alma.report import charts, defence_wording
from alma.report.next_step import after_defence
from alma.report.rendering import render
from alma.tensor_files import read_tensors


def defence_page(store: RunStore, summary: DefenceSummary) -> str:
    stored = read_tensors(store.folder / contents.EXAMPLES_FILE)
    sides = [
        {key.partition(".")[2]: value for key, value in stored.items() if key.startswith(side)}
        for side in ("before", "after")
    ]
    fresh = [r for r in (summary.fresh, *summary.other_attacks) if r.name == summary.fresh.name]
    lines = [
        charts.Line("without the defence", {r.eps: r.before for r in fresh}, drawing.ATTACK),
        charts.Line("with the defence", {r.eps: r.after for r in fresh}, drawing.ENCODER, "s-"),
    ]
    kind = Incidents(summary.sensors) if summary.sensors else kind_of_data(summary.pictures)
    examples = list(map(Examples.from_named, sides))
    rows = range(len(examples[0].original))
    shown = [[kind.show(side, row).panels for side in examples] for row in rows]
    curve = drawing.embedded(charts.against_eps(summary, lines))
    return render(
        "defence.html",
        summary,
        said=defence_wording,
        step=after_defence(summary),
        curve=curve,
        examples=shown,
    )
