"""What was done to the user's data on the way in. `report/note_sentences.py` words each kind."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto

from alma.errors import AlmaError


class Caution(Enum):
    """Something was left out or guessed. A terminal says so, and Python warns."""

    UNREADABLE_FILES = auto()
    OTHER_FILES = auto()
    HIDDEN_FOLDERS = auto()
    LINKED_FOLDERS = auto()
    FORBIDDEN_FOLDERS = auto()
    RUN_FOLDERS = auto()
    FURTHER_ARRAYS = auto()
    OTHER_ARRAYS = auto()
    FRAMES = auto()
    EXTRA_SAMPLES = auto()
    EDGES = auto()
    COLOUR = auto()
    PEAKS = auto()
    CHANNELS = auto()
    END_OF_SOUND = auto()
    TITLE = auto()
    BLANK_LINES = auto()
    WORKSHEETS = auto()
    UNKNOWN_HEADINGS = auto()
    BLANK_SCALING = auto()
    NO_COLUMNS = auto()
    UNREADABLE_ROWS = auto()
    LEFTOVER_ROWS = auto()
    ROWS_WITHOUT_GROUP = auto()
    SPLIT_GROUPS = auto()
    SHORT_GROUPS = auto()
    OTHER_WINDOW_ORDER = auto()


class Conversion(Enum):
    """Only the report lists these."""

    LAYOUT = auto()
    RESIZED = auto()
    RANDOM_CROPS = auto()
    SERVED_CROPS = auto()
    GREY_COPIED = auto()
    OVER_WHITE = auto()
    MONO_COPIED = auto()
    RESAMPLED = auto()
    SILENCE_ADDED = auto()
    DECIMAL_COMMAS = auto()
    SCALED = auto()
    WINDOW_ORDER = auto()


@dataclass(frozen=True)
class Note:
    kind: Caution | Conversion
    facts: tuple[tuple[str, object], ...] = ()
    names: tuple[str, ...] = ()
    """The files or items that it is about."""

    @classmethod
    def of(cls, kind: Caution | Conversion, **facts: object) -> "Note":
        return cls(kind, tuple(facts.items()))

    @property
    def is_caution(self) -> bool:
        return isinstance(self.kind, Caution)

    def about(self, names: Iterable[str]) -> list["Note"]:
        """Return this note about some things, or no note if there are none."""
        named = replace(self, names=tuple(names))
        return [named] if named.names else []


class NotesByName:
    """Gathers the names of the inputs that each note applies to."""

    def __init__(self) -> None:
        self._names: dict[Note, list[str]] = defaultdict(list)

    def add(self, name: str, notes: Iterable[Note]) -> None:
        for note in notes:
            self._names[note].append(name)

    @contextmanager
    def skipping(self, name: str, allowed: bool) -> Iterator[None]:
        """If it is `allowed`, note an unreadable input and carry on."""
        try:
            yield
        except AlmaError:
            if not allowed:
                raise
            self.add(name, [Note(Caution.UNREADABLE_FILES)])

    def notes(self) -> tuple[Note, ...]:
        return tuple(replace(note, names=tuple(names)) for note, names in self._names.items())
