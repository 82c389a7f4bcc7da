"""The files of a folder."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from alma.notes import Caution, Note, NotesByName

# No HEIC is read, but skipping a phone's pictures would be worse than an error.
PICTURES = frozenset(
    """.png .apng .jpg .jpeg .jpe .jfif .mpo .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif
    .jp2 .heic .heif""".split()  # noqa: SIM905
)
SOUNDS = frozenset((".wav", ".wave", ".flac"))


def list_folder(folder: Path) -> tuple[list[Path], list[Note]]:
    """Return the files below `folder` in a stable order, and notes on the folders passed over."""
    found, visited, remarks = [], set[Path](), NotesByName()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders.sort()
        for name in list(folders):
            if reason := _passed_over(Path(parent, name), visited):
                remarks.add(name_in(folder, Path(parent, name)), [Note(reason)])
                folders.remove(name)
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(found, key=lambda path: path.parts), list(remarks.notes())


def _passed_over(folder: Path, visited: set[Path]) -> Caution | None:
    if folder.name.startswith((".", "__MACOSX")):
        return Caution.HIDDEN_FOLDERS
    if folder.resolve() in visited:
        return Caution.LINKED_FOLDERS
    if not os.access(folder, os.R_OK | os.X_OK):
        return Caution.FORBIDDEN_FOLDERS
    run_file = folder / "run.json"
    if run_file.is_file() and b'"identity"' in run_file.read_bytes():
        return Caution.RUN_FOLDERS
    return None


def name_in(root: Path, path: Path) -> str:
    # A name that is not UTF-8 could be written to no report.
    return os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace")


def count_by_suffix(paths: Sequence[Path]) -> list[str]:
    kinds = Counter(name_in(path.parent, path).rpartition(".")[2].lower() for path in paths)
    return [f"{count:,} {suffix}" for suffix, count in kinds.items()]
