"""What an attack on one batch comes to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from alma.data.examples import Examples
from alma.problem.scores import Scores
from alma.rows import spread
from alma.search.record import Record


@dataclass(frozen=True)
class Outcome:
    indices: Sequence[int]
    examples: Examples
    scores: Scores
    methods: Sequence[str] = ()
    record: Record = field(default_factory=Record)

    def with_rows(self, rows: Tensor, other: "Outcome", method: str) -> "Outcome":
        """Take the marked `rows` from `other`, which `method` found."""

        def mixed(own: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, Tensor]:
            return {k: torch.where(spread(rows, v), others[k], v) for k, v in own.items()}

        pairs = zip(self.methods, rows.tolist(), strict=True)
        return replace(
            self,
            examples=Examples.from_named(mixed(self.examples.named(), other.examples.named())),
            scores=Scores.from_named(mixed(self.scores.named(), other.scores.named())),
            methods=[method if taken else name for name, taken in pairs],
        )


def scores_of(outcomes: Iterable[Outcome]) -> Scores:
    return Scores.joined(outcome.scores for outcome in outcomes)
