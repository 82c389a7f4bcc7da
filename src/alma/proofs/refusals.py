"""How a proof says no."""

from collections.abc import Iterator
from contextlib import contextmanager

from alma.errors import AlmaError, first_line, raise_if_out_of_memory

WITHOUT = "Audit this one without a proof."
_SUPPORTED = (
    "Proofs cover small networks of linear layers, convolutions, BatchNorm, sums, products, "
    f"pooling, LSTM, GRU and the usual activations. {WITHOUT}"
)


class Refusal(AlmaError):
    """Nothing can be proved. An attack is still possible."""

    @property
    def cause(self) -> str:
        """The message, for an audit that goes on without a proof."""
        return str(self).removesuffix(WITHOUT).strip()


def refusal(cause: str, remedy: str = _SUPPORTED) -> Refusal:
    return Refusal(f"Nothing can be proved, because {cause}. {remedy}")


@contextmanager
def refusing(cause: str) -> Iterator[None]:
    """Turn someone else's error into a refusal."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise refusal(f"{cause} ({first_line(error)})") from error
