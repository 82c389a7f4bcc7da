"""A progress bar for a terminal or a notebook, with the time that is left."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module

from rich import progress
from rich.console import Console

from alma.durations import in_words
from alma.progress import Progress, silent
from alma.text import printable

Show = Callable[[float, str], None]
"""Is given the share that is done, and the time that is left in words."""

_WINDOW = 512
"""The estimate follows the pace of so many updates, which are at least `_APART` seconds apart."""
_APART = 0.25


def is_watched() -> bool:
    console = Console(stderr=True)
    return console.is_jupyter or (sys.stderr is not None and sys.stderr.isatty())


def announce(sentence: str) -> None:
    """Say something about the work to come, above the bar."""
    print("\n".join(map(printable, sentence.split("\n"))), file=sys.stderr, flush=True)


def own_or_bar(progress: Progress | None, label: str) -> AbstractContextManager[Progress]:
    return nullcontext(progress) if progress else bar(label)


@contextmanager
def bar(label: str, shown: bool = True) -> Iterator[Progress]:
    if not (shown and is_watched()):
        yield silent
        return
    seen = deque[tuple[float, float]](maxlen=_WINDOW)
    console = Console(stderr=True)
    with _in_a_notebook(label) if console.is_jupyter else _on_a_terminal(label, console) as show:

        def update(done: float) -> None:
            now = time.monotonic()
            if seen and now - seen[-1][0] < _APART:
                return
            seen.append((now, done))
            then, before = seen[0]
            left = ""
            if before < done < 1 and now - then > 2:
                left = f"about {in_words((now - then) * (1 - done) / (done - before))} left"
            show(done, left)

        yield update


@contextmanager
def _on_a_terminal(label: str, console: Console) -> Iterator[Show]:
    columns = (
        progress.SpinnerColumn("line"),
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.TextColumn("{task.percentage:5.1f} %"),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
    )
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False
    ) as live:
        task = live.add_task(label, total=1, left="")
        yield lambda done, left: live.update(task, completed=done, left=left)


@contextmanager
def _in_a_notebook(label: str) -> Iterator[Show]:
    """Rich's own bar needs ipywidgets there, and without it warns at every update."""
    line = import_module("IPython.display").display(
        {"text/plain": label}, raw=True, display_id=True
    )

    def show(done: float, left: str) -> None:
        text = f"{label} {100 * done:.0f} % {left}"
        drawn = f'<progress value="{done:.3f}"></progress> {text}'
        line.update({"text/plain": text, "text/html": drawn}, raw=True)

    try:
        yield show
    finally:
        line.update({"text/plain": ""}, raw=True)
