"""Several models' audits of the same inputs, from the best to the worst."""

from dataclasses import dataclass

from alma.auditing.gate_wording import budget
from alma.auditing.summary import Summary
from alma.text import number, printable


@dataclass(frozen=True)
class Entry:
    folder: str
    summary: Summary
    clean: float
    attacked: float
    sound: bool
    """Whether its measurement can be trusted. One that cannot is not ranked."""
    tied: bool
    """Whether a paired 95 % interval cannot tell it from the first."""


@dataclass(frozen=True)
class Ranking:
    entries: tuple[Entry, ...]
    eps: float
    clean: str
    attacked: str
    """What the two figures of an entry are."""
    higher_is_better: bool

    @property
    def size(self) -> str:
        return budget(self.entries[0].summary, self.eps)

    def verdict(self) -> str:
        first, *others = self.entries
        if not first.sound:
            return "None of these measurements can be trusted, so no model is ranked."
        rivals = [entry for entry in others if entry.sound]
        if not rivals:
            return f"Only the measurement of {first.folder} can be trusted, so it has no rival."
        if tied := [entry.folder for entry in rivals if entry.tied]:
            return (
                f"At {self.size}, {first.folder} cannot be told apart from {', '.join(tied)} "
                f"by its {self.attacked}."
            )
        return (
            f"At {self.size}, {first.folder} holds up best: its {self.attacked} is "
            f"{self.written(first.attacked)}, against {self.written(rivals[0].attacked)} for "
            f"{rivals[0].folder}."
        )

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [
                str(place) if entry.sound else "in doubt",
                printable(entry.folder),
                printable(entry.summary.origin.model),
                *map(self.written, (entry.clean, entry.attacked)),
            ]
            for place, entry in enumerate(self.entries, 1)
        ]
        return ["rank", "run", "model", self.clean, self.attacked], rows

    @staticmethod
    def written(value: float) -> str:
        return f"{value:,}" if isinstance(value, int) else number(value)
