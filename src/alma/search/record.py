"""What a search notes about itself, for the checks to read."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from alma.gradients.blocker import Blocker


@dataclass(frozen=True)
class Standing:
    """How far the attacker had got at one moment, summed over some inputs."""

    gain: float = 0.0
    wins: int = 0

    def __add__(self, other: "Standing") -> "Standing":
        return Standing(self.gain + other.gain, self.wins + other.wins)


@dataclass(frozen=True)
class Record:
    inputs: int = 0
    """How many were searched. Those that started past a threshold were not."""
    steps: int = 0
    """The most that one of them was allowed."""
    early: Standing = field(default_factory=Standing)
    """At two thirds of the last climb."""
    climbed: Standing = field(default_factory=Standing)
    """At the end of the last climb."""
    polished: Standing = field(default_factory=Standing)
    """After the last step along a gradient."""
    final: Standing = field(default_factory=Standing)
    tries: int = 0
    """How many changes were then tried with no gradient."""
    reachable: dict[str, int] = field(default_factory=dict)
    """For each switch, by name: how many inputs can be pushed over it."""
    unexplored: tuple[str, ...] = ()
    """The switches that the steps did not suffice for."""
    blockers: tuple[Blocker, ...] = ()
    """Those that only some inputs met."""
    queries: int = 0
    """How many a search by queries spent, on all these inputs."""

    def __add__(self, other: "Record") -> "Record":
        sides = self.reachable, other.reachable
        return Record(
            self.inputs + other.inputs,
            max(self.steps, other.steps),
            self.early + other.early,
            self.climbed + other.climbed,
            self.polished + other.polished,
            self.final + other.final,
            max(self.tries, other.tries),
            {
                name: sum(side.get(name, 0) for side in sides)
                for name in sorted({*sides[0], *sides[1]})
            },
            tuple(dict.fromkeys(self.unexplored + other.unexplored)),
            tuple(sorted({*self.blockers, *other.blockers}, key=str)),
            self.queries + other.queries,
        )


def total(records: Iterable[Record]) -> Record:
    return sum(records, Record())
