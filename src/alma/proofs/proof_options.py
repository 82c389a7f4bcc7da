"""What a user can say about a proof."""

from dataclasses import dataclass
from typing import Annotated

from alma.errors import AlmaError


@dataclass(frozen=True)
class Proving:
    prove: Annotated[bool, "Also prove which inputs no attack can break. For small models."] = False
    splits: Annotated[
        int | None, "A proof's budget of splits per input: 200, or fewer on a larger model."
    ] = None
    tighten: Annotated[bool, "Keep tightening a proof's bound after its verdict."] = False

    def __post_init__(self) -> None:
        if not isinstance(self.prove, bool):
            raise AlmaError(f"prove is {self.prove!r}. Give True, and any budget as splits.")
        if self.splits is not None and (not isinstance(self.splits, int) or self.splits < 0):
            raise AlmaError(f"splits is {self.splits!r}. Give a whole number, 0 or more.")
        if not self.prove and (self.splits is not None or self.tighten):
            raise AlmaError("splits and tighten are options of a proof. Add --prove.")
