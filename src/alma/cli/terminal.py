"""What the commands print. Users' text is never read as markup or as terminal codes."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from alma.api.bar import bar
from alma.auditing.store.contents import REPORT_FILE
from alma.notes import Note
from alma.progress import Progress
from alma.report.next_step import Step
from alma.report.note_sentences import sentence
from alma.report.wording import DOUBTED, LOWER_BOUND, SOUND
from alma.serialising import to_plain
from alma.text import printable


class Exit(IntEnum):
    OK = 0
    FAILURE = 1
    MISTAKE = 2


def say(text: str, style: str = "") -> None:
    Console(soft_wrap=True).print(Text(printable(text), style))


def complain(text: str, label: str = "Error: ") -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble((label, "bold red"), printable(text)))


def show_losses(notes: Iterable[Note]) -> None:
    for note in notes:
        if note.is_caution:
            complain(sentence(note), "Note: ")


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(header):
        table.add_column(
            Text(title), justify="left" if position < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200  # a log has no edge to fold at
    console.print(table)


def show_doubts(doubts: Sequence[str]) -> None:
    say(*((DOUBTED, "bold red") if doubts else (SOUND,)))
    for doubt in doubts:
        say(f"  {doubt}", "red")
    say(LOWER_BOUND, "dim")


def show_next(step: Step) -> None:
    say(f"Next: {step.reason}")
    say(f"  {step.command}", "bold")


def show_report(folder: Path) -> None:
    say(f"Report: {folder / REPORT_FILE}")


def print_json(result: object) -> None:
    print(json.dumps(to_plain(result), indent=2))


@contextmanager
def working(label: str, shown: bool = True) -> Iterator[Progress]:
    """Show a bar with the time left on a terminal. Keep the model's own prints off our output."""
    with redirect_stdout(sys.stderr), bar(label, shown) as progress:
        yield progress
