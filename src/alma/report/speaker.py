"""The `Reporter` of the commands and of the public functions."""

from collections.abc import Callable
from dataclasses import dataclass

from alma.auditing.store.run_store import RunStore
from alma.auditing.summary import Origin, Summary
from alma.durations import in_words
from alma.notes import Note
from alma.report import note_sentences, verdict
from alma.report.next_step import within_an_hour


@dataclass(frozen=True)
class Speaker:
    announce: Callable[[str], None]
    warn: Callable[[str], None]

    def announce_duration(self, seconds: float, origin: Origin) -> None:
        said = f"This will take about {in_words(seconds)}."
        if seconds > 3600:
            said += " " + within_an_hour(origin)
        self.announce(said)

    def sentence(self, note: Note) -> str:
        return note_sentences.sentence(note)

    def verdict(self, summary: Summary) -> str:
        return verdict.sentence(summary)

    def first_screen(self, store: RunStore, summary: Summary) -> str:
        from alma.report.audit_page import inline_page  # Matplotlib is slow to import

        return inline_page(store, summary)

    def write_page(self, store: RunStore) -> None:
        from alma.report.pages import write_page  # Matplotlib is slow to import

        write_page(store)
