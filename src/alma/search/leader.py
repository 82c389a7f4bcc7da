"""Each row's best point so far, while several ways of searching take their turns."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from alma.rows import marked
from alma.search.optimizers import Best


@dataclass
class Leader:
    delta: Tensor
    gain: Tensor
    methods: list[str]
    most: float
    """The gain at which a row is finished."""

    @property
    def open(self) -> Tensor:
        return self.gain < self.most

    def offer(self, rows: Tensor, found: Best, method: str | Sequence[str]) -> None:
        """Keep what is better."""
        better = (found.score > self.gain[rows]) & self.open[rows]
        self.delta[rows[better]], self.gain[rows[better]] = found.delta[better], found.score[better]
        for place in marked(better).tolist():
            self.methods[int(rows[place])] = method if isinstance(method, str) else method[place]
