"""An audit's first screen, on the terminal."""

from pathlib import Path

from alma.auditing.gate_wording import against_baseline, budget
from alma.auditing.store.run_store import RunStore
from alma.auditing.store.shards import Shards
from alma.auditing.summary import Summary
from alma.cli import terminal
from alma.cli.terminal import say
from alma.report import incident_wording, proof_wording, second_model_wording, verdict, wording
from alma.report.next_step import next_step
from alma.text import number

_WRITTEN = {
    "tables/{:02}/attacked.csv": "The attacked table",
    "copies/{:02}": "The attacked copies",
    "png/{:02}-attacked": "The attacked pictures",
}


def show_audit(summary: Summary, out: Path) -> None:
    say(verdict.sentence(summary), "bold")
    for sentence in (*incident_wording.at_risk(summary), *second_model_wording.sentences(summary)):
        say(sentence)
    figures = verdict.figures(summary)
    width = max((len(figure.value) for figure in figures), default=0)
    for figure in figures:
        say(f"  {figure.value:>{width}}  {figure.meaning}")
    if len(summary.results) > 1:
        terminal.show_table(*verdict.by_eps(summary))
    if summary.headline.shares:
        say(proof_wording.sentence(summary), "bold")
        terminal.show_table(*proof_wording.table(summary))
    _show_causes(summary)
    if summary.baseline:
        say(f"Against {wording.other_run(summary)} {summary.baseline.folder}:", "bold")
        for change in summary.baseline.changes:
            say(f"  {against_baseline(summary, change)}{wording.its_interval(change)}.")
        for note in summary.baseline.notes:
            say(f"  {note}", "yellow")
    if summary.is_replay:
        say(wording.REPLAYED, "bold")
    else:
        terminal.show_doubts(wording.doubts(summary))
    for warning in wording.warnings(summary):
        say(warning, "yellow")
    if summary.gate and not any(ruling.code for ruling in summary.gate):
        say("Gate passed. " + " ".join(ruling.detail for ruling in summary.gate), "green")
    _show_files(summary, out)
    terminal.show_next(next_step(summary))
    terminal.show_report(out)


def _show_causes(summary: Summary) -> None:
    result = summary.headline
    if summary.worst[0].real_score is not None:
        say(f"Worst case: {verdict.of_case(summary, summary.worst[0])}.")
    if result.blame and result.blame[0].confirmed:
        say(verdict.blame(result))
    for blocker in result.blockers[:5]:
        say(f"{'Handled' if blocker.repaired else 'Not repaired'}: {blocker}.")


def _show_files(summary: Summary, out: Path) -> None:
    for result in summary.results:
        position = Shards.at(RunStore(out), result.eps).number
        for pattern, what in _WRITTEN.items():
            if (path := out / pattern.format(position)).exists():
                damage = result.mean_png_damage
                measured = "" if damage is None else f" (damage {number(damage)} as saved)"
                say(f"{what} at {budget(summary, result.eps)}: {path}{measured}")
