"""CSV and TSV files. chardet finds the encoding, and CleverCSV the separator."""

import csv
import io
import itertools
import lzma
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from alma.data.table.sheets import HEAD, SAVE_AS, Row, Sheet, explained, sheet_of_rows
from alma.errors import AlmaError
from alma.file_kinds import require_kind

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
PACKINGS = (".gz", ".bz2", ".zst", ".xz")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
"""Among more, a few accents in a table of numbers are taken for Cyrillic or Chinese."""
_SAMPLE = 2**17


def open_text(path: Path, expected: Collection[str]) -> Sheet:
    require_kind(path, _own_kinds(path), SAVE_AS)
    encoding = _encoding(path)
    separator = _separator(path, encoding)
    sheet = sheet_of_rows(path, lambda: _rows(path, encoding, separator), expected)
    sheet.separator, sheet.encoding = separator, encoding
    return sheet


def _own_kinds(path: Path) -> tuple[str, ...]:
    return "text", path.suffix.lower()[1:]


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    suffix = path.suffix.lower()
    with explained(path, _own_kinds(path), pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile):
        file: Any
        if suffix == ".zip":
            archive = zipfile.ZipFile(path)
            file = archive.open(_only_table(path, archive))
        elif suffix == ".xz":
            file = lzma.open(path)  # noqa: SIM115
        else:
            file = pa.input_stream(path, {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(suffix))
        with file:
            yield file


def _only_table(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [
        member
        for member in archive.infolist()
        if not (member.is_dir() or PurePosixPath(member.filename).name.startswith("."))
    ]
    tables = [member for member in members if member.filename.lower().endswith(SUFFIXES)]
    if len(members) == 1 and path.stem.lower().endswith(SUFFIXES):
        tables = members
    if len(tables) != 1 or tables[0].flag_bits & 1:  # which marks a password
        raise AlmaError(
            f"{path} is a zip archive, and alma reads one only if it holds a single CSV or TSV "
            "file, with no password. Unpack it, and name what is inside."
        )
    return tables[0]


def _encoding(path: Path) -> str:
    import chardet  # slow to import

    with _unpacked(path) as file:
        # The first accent may come after any number of rows.
        while block := file.read(_SAMPLE):
            if not block.isascii() or b"\0" in block[:4]:
                sample = block + file.read(4)
                found = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]
                return found or "utf-8"
    return "utf-8"


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with _unpacked(path) as file:
            yield from io.TextIOWrapper(file, encoding, newline="")
    except UnicodeDecodeError as error:
        raise AlmaError(
            f"{path} is not {encoding} text throughout: it has the byte "
            f"{error.object[error.start]:#04x}. Save it as “CSV UTF-8”."
        ) from None


def _separator(path: Path, encoding: str) -> str:
    import clevercsv  # slow to import

    head = "".join(itertools.islice(_lines(path, encoding), HEAD))[:_SAMPLE].replace("\0", "")
    dialect = clevercsv.Detector().detect(head, list(",;\t|"), method="consistency")
    found = (dialect and dialect.delimiter) or ","
    # Under the header "level, m;flow, l/s", the row 1,5;2,5 splits evenly at its commas too.
    cut = re.search(r"\d,\d+([;\t])-?\d", re.sub(r'"[^"]*"', "", head))
    if found == "," and cut and head.count(cut[1]) >= head.count("\n") / 2:
        return cut[1]
    return found


def _rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
    lines = _lines(path, encoding)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise AlmaError(
            f"{path} cannot be read from line {line} ({error}). Look for a stray quotation mark."
        ) from None
