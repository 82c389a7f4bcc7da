"""Print to a terminal or a pipe whose encoding lacks some of our characters, as cp1252 does."""

import codecs
import io
import sys

_SPELLED = {
    "κ": "kappa", "σ": "sigma", "∞": "inf", "≥": ">=", "≤": "<=", "→": "->", "−": "-", "–": "-",
    "’": "'", "′": "'", "×": "x", "±": "+-", "·": "-", "…": "...", "₂": "2", "‖": "|",
}  # fmt: skip


def _spelled(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_SPELLED.get(c) or ascii(c)[1:-1] for c in lacking), error.end


def spell_out_what_cannot_be_encoded() -> None:
    codecs.register_error("alma-spelled", _spelled)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="alma-spelled")
