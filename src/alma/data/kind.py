"""What every kind of data offers to a report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from alma.data.examples import Examples
from alma.drawing import Panel


@dataclass(frozen=True)
class Shown:
    """One input before and after its attack."""

    panels: Sequence[Panel] = ()
    sounds: Sequence[Panel] = ()
    columns: Sequence[Sequence[Any]] = ()
    """For each column: its name, and its value in each of the two inputs and the two outputs."""


class Kind:
    """A subclass gives `show`, and the words that differ."""

    noun = "inputs"
    value = "value"
    column = "columns"
    """What `max_changed` counts."""
    is_for_the_senses = False
    """Whether the worst cases say more than any chart, and so come first."""
    footnote = ""
    """Explains what `show` gives."""

    def show(self, examples: Examples, row: int) -> Shown:
        raise NotImplementedError

    def show_inputs(self, examples: Examples, row: int) -> Shown:
        """Show a case of a model that returns no reconstruction."""
        same = {"original_output": examples.original, "attacked_output": examples.attacked}
        shown = self.show(replace(examples, **same, details={}), row)
        return Shown(
            [panel for panel in shown.panels if not panel.of_output],
            [sound for sound in shown.sounds if not sound.of_output],
            [column[:3] for column in shown.columns],
        )
