"""What a run needs of whoever speaks to the user."""

from collections.abc import Callable
from typing import Protocol

from alma.auditing.store.run_store import RunStore
from alma.auditing.summary import Origin, Summary
from alma.notes import Note


class Reporter(Protocol):
    @property
    def announce(self) -> Callable[[str], None]:
        """Tells the user of the work to come."""

    @property
    def warn(self) -> Callable[[str], None]: ...

    def announce_duration(self, seconds: float, origin: Origin) -> None: ...

    def sentence(self, note: Note) -> str: ...

    def verdict(self, summary: Summary) -> str: ...

    def first_screen(self, store: RunStore, summary: Summary) -> str:
        """Return the top of an audit's report, as HTML that may stand in another page."""

    def write_page(self, store: RunStore) -> None:
        """Build the report from a folder that has its summary."""
