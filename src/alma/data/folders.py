"""The files of a folder, and what to say of those that were not read."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from alma.errors import AlmaError

# No HEIC is read, but skipping a phone's pictures would be worse than an error.
PICTURES = frozenset(
    """.png .apng .jpg .jpeg .jpe .jfif .mpo .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif
    .jp2 .heic .heif""".split()  # noqa: SIM905
)
SOUNDS = frozenset((".wav", ".wave", ".flac"))


def list_folder(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the files below `folder` in a stable order, and notes on the folders passed over."""
    found, visited, remarks = [], set[Path](), Remarks()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders.sort()
        for name in list(folders):
            if reason := _passed_over(Path(parent, name), visited):
                remarks.add(name_in(folder, Path(parent, name)), [reason])
                folders.remove(name)
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(found, key=lambda path: path.parts), list(remarks.notes())


def _passed_over(folder: Path, visited: set[Path]) -> str | None:
    if folder.name.startswith((".", "__MACOSX")):
        return "Hidden folders were left out"
    if folder.resolve() in visited:
        return "Links to folders that were read already were left out"
    if not os.access(folder, os.R_OK | os.X_OK):
        return "Folders that you may not read were left out"
    run_file = folder / "run.json"
    if run_file.is_file() and b'"identity"' in run_file.read_bytes():
        return "Folders that hold a run of alma were left out"
    return None


def name_in(root: Path, path: Path) -> str:
    # A name that is not UTF-8 could be written to no report.
    return os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace")


def about(what: str, names: Sequence[str]) -> list[str]:
    """Return a note that says `what` of some files, or none if there are none."""
    more = f" and {len(names) - 20:,} more" if len(names) > 20 else ""
    return [f"{what}: {', '.join(names[:20])}{more}."] if names else []


def about_others(paths: Sequence[Path]) -> list[str]:
    kinds = Counter(name_in(path.parent, path).rpartition(".")[2].lower() for path in paths)
    return about("Files of other kinds were left out", [f"{n:,} {k}" for k, n in kinds.items()])


class Remarks:
    """What was changed or left out, with the names of the inputs concerned."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, name: str, remarks: Iterable[str]) -> None:
        for remark in remarks:
            self._names[remark].append(name)

    @contextmanager
    def skipping(self, name: str, allowed: bool) -> Iterator[None]:
        try:
            yield
        except AlmaError:
            if not allowed:
                raise
            self.add(name, ["Unreadable, and left out"])

    def notes(self) -> tuple[str, ...]:
        return tuple(note for item in self._names.items() for note in about(*item))
