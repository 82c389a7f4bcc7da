"""What a proof returns."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, repr=False)
class Proof:
    """Each input is broken, proved or open. Every tensor has one row per input."""

    broken: Tensor
    """Whether `adversarial` scores on the attacker's side of the threshold."""
    proved: Tensor
    """Whether no legal change can do so."""
    bound: Tensor
    """No legal change passes this score: it is a lower bound for `Hide`, else an upper one.

    It is in float64, and is 0 or infinity where no work was done.
    """
    adversarial: Tensor
    """The worst legal input that was found."""
    score: Tensor
    """Of `adversarial`. The true worst case lies between this and `bound`."""
    clean_score: Tensor
    already: Tensor
    """Whether the input was on the attacker's side with no change. It then counts as broken."""

    def __repr__(self) -> str:
        counts = (int(flags.sum()) for flags in (self.broken, self.proved, self.open))
        return "<Proof: {:,} broken, {:,} proved, {:,} open>".format(*counts)

    @property
    def open(self) -> Tensor:
        return ~(self.broken | self.proved)


@dataclass(frozen=True)
class Shares:
    """Of an audit's inputs that did not start on the attacker's side. The three add up to 1."""

    broken: float
    proved: float
    open: float
