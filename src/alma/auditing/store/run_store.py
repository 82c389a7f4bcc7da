"""A run folder: its lock, its identity, and the list of the files that alma wrote in it."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from alma.atomic import UNFINISHED, write_bytes
from alma.auditing.store import contents, files, upgrade
from alma.auditing.store.contents import RUN_FILE
from alma.errors import AlmaError
from alma.serialising import to_plain

_ELSEWHERE = "Choose another --out."
_FOREIGN = "files that alma did not write"


@dataclass(frozen=True)
class Claim:
    """The terms on which a run takes a folder."""

    overwrite: bool = False
    data: Sequence[Path] = ()
    """The files of its inputs, which may not lie in the folder."""
    models: Sequence[Path] = ()
    """The files of its model, which it may not replace."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values assumed for options that an older run's identity does not record."""
    rounding: float = 1e-3
    warn: Callable[[str], None] = warnings.warn


class RunStore:
    """A run folder, with a list of the files that alma wrote there, so that it touches no others.

    Each `worker` keeps a list of its own, since appending is not atomic across machines.
    """

    def __init__(self, folder: Path, worker: int = 0) -> None:
        self.folder, self._list = folder, folder / ".alma" / f"written-{worker}.jsonl"
        self._known: set[str] = set()

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def record(self) -> dict[str, Any]:
        run = files.read_json(self.folder / RUN_FILE) if self.has(RUN_FILE) else {}
        if not {"kind", "identity"} <= run.keys():
            raise AlmaError(
                f"{self.folder} is not a run folder. Give the --out folder of an earlier command."
            )
        return run

    def output(self, name: str) -> Path:
        """List a file as ours, and return the path to write it to."""
        if not self._known or (self.has(name) and name not in self._known):
            self._known = self._listed()
        if name not in self._known:
            self._refuse_foreign([name] if self.has(name) else [])
            self._refuse_foreign([f".alma/{self._list.name}"] * self._list.is_symlink())
            self._known.add(name)
            self._list.parent.mkdir(parents=True, exist_ok=True)
            added = [name] if self._list.exists() else sorted(self._known)
            with self._list.open("a") as file:  # each entry starts a line, in case one was cut off
                file.write("".join("\n" + json.dumps(entry) for entry in added))
        return self.folder / name

    def written(self) -> set[str]:
        """Return our files, with those of a defence's audits. None lies outside the folder."""
        names, root = self._listed(), self.folder.resolve()
        for audit in contents.DEFENCE_AUDITS if contents.DEFENCE_FILE in names else ():
            inner = RunStore(self.folder / audit)
            names |= {f"{audit}/{name}" for name in inner.written()}
        inside = (name for name in names if (root / name).parent.resolve().is_relative_to(root))
        return {name for name in inside if (root / name).is_file()}

    def remove(self, *names: str) -> None:
        # The run's record goes last, since after a crash it is what identifies the other files.
        for name in sorted(names, key=lambda name: name == RUN_FILE):
            for path in (self.folder / name, self.folder / (name + UNFINISHED)):
                path.unlink(missing_ok=True)

    def clear(self) -> None:
        """Remove all that we wrote, except the record."""
        self.remove(*self.written() - {RUN_FILE})
        self.output(RUN_FILE)
        for place in (".", *contents.DEFENCE_AUDITS):
            for path in self.folder.glob(f"{place}/.alma/written-*"):
                if path != self._list and (place == "." or not self.has(f"{place}/{RUN_FILE}")):
                    path.unlink()
        write_bytes(self._list, json.dumps(RUN_FILE).encode())
        self._known = set()

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            lock = FileLock(self.folder / ".alma" / "lock").acquire(blocking=False)
        except Timeout:
            raise AlmaError(
                f"Another command is writing to {self.folder}. Wait, or choose another --out."
            ) from None
        with lock:
            yield

    @contextmanager
    def claimed(self, run: Mapping[str, Any], claim: Claim) -> Iterator[None]:
        """Hold the folder for `run`, and keep what the same run has finished there.

        `run` has a `kind` and an `identity`. The model's `behaviour` and a digest of its `code`
        may come with them.
        """
        wanted = json.loads(json.dumps(to_plain({"format": files.FORMAT, "behaviour": (), **run})))
        if self.folder.exists() and not self.folder.is_dir():
            raise AlmaError(f"{self.folder} is a file. Give a folder for the results.")
        if not self._list.parent.exists():
            self._resumes(wanted, claim)  # a folder that is refused does not even get a lock
        with self.locked():
            resumes = self._resumes(wanted, claim)
            if not resumes and not claim.overwrite:
                self.discard(
                    "the code of the model, the goal or the threat has changed", claim.warn
                )
            elif not resumes:
                self.clear()
            files.write_json(self.output(RUN_FILE), wanted)
            yield

    def discard(self, reason: str, warn: Callable[[str], None]) -> None:
        """Start the run again, and first say so if it has finished any work."""
        if self.written() - {RUN_FILE}:
            warn(f"The work in {self.folder} is discarded and done again, because {reason}.")
        self.clear()

    def copy_to(self, folder: Path, claim: Claim) -> None:
        if folder.resolve() != self.folder.resolve():
            target = RunStore(folder)
            with self.locked(), target.claimed(self.record(), claim):
                target.clear()  # even of the same run, whose batches may be cut differently
                for name in self.written():
                    write_bytes(target.output(name), (self.folder / name).read_bytes())

    def _resumes(self, wanted: dict[str, Any], claim: Claim) -> bool:
        """Refuse the folder, or say whether what it holds is this run's."""
        ours, kind, overwrite = self.written(), wanted["kind"], claim.overwrite
        inputs = {path.resolve() for path in (*claim.data, *claim.models)}
        try:
            held = self.record() if RUN_FILE in ours else {}
        except AlmaError:
            if not overwrite:
                raise
            held = {}
        if held.get("kind") in ("train", "defend") and held["kind"] != kind:
            raise AlmaError(f"{self.folder} holds a model from `alma {held['kind']}`. {_ELSEWHERE}")
        if used := sorted(inputs & {(self.folder / name).resolve() for name in ours}):
            raise AlmaError(f"{used[0]} is an input, and would be replaced. {_ELSEWHERE}")
        self._refuse_holding(claim.data)
        self._refuse_foreign(sorted(contents.present(self.folder, wanted) - ours))
        difference = _difference(held, wanted, claim)
        same_code = held.get("code", wanted.get("code")) == wanted.get("code")
        if not (difference or same_code) and kind == "defend":  # it would lose trained filters
            difference = "model code"
        litter = (".alma", ".DS_Store", f"*{UNFINISHED}")
        others = (path for path in self.folder.glob("*") if not any(map(path.match, litter)))
        if difference and any(others) and not overwrite:
            what = f"a different run (another {difference})" if held else _FOREIGN
            raise AlmaError(f"{self.folder} holds {what}. {_ELSEWHERE[:-1]}, or add --overwrite.")
        return same_code and not (difference or overwrite)

    def _refuse_holding(self, data: Sequence[Path]) -> None:
        """Refuse a folder that holds input files. Reading data skips run folders, so the next run
        would miss those inputs."""
        root = self.folder.resolve()
        for parent, path in {path.parent: path for path in data}.items():
            if parent.resolve().is_relative_to(root):
                raise AlmaError(f"{self.folder} holds an input of this run, {path}. {_ELSEWHERE}")

    def _refuse_foreign(self, names: Sequence[str]) -> None:
        if names:
            raise AlmaError(
                f"{self.folder / names[0]} is in the way, and alma did not write it. "
                "Move it, or choose another --out."
            )

    def _listed(self) -> set[str]:
        if lists := list(self.folder.glob(".alma/written-*.jsonl")):
            lines = (line for path in lists for line in path.read_text().splitlines())
            return {json.loads(line) for line in lines if line.endswith('"') and len(line) > 1}
        try:
            return upgrade.written_files(self.folder, self.record())
        except (AlmaError, KeyError):
            return set()


def _difference(held: dict[str, Any], wanted: dict[str, Any], claim: Claim) -> str:
    if held.get("kind") != wanted["kind"]:
        return "command"
    earlier = to_plain(dict(claim.defaults)) | held["identity"]
    for key, value in wanted["identity"].items():
        if earlier.get(key) != value:
            return str(key)
    return "" if behaves_alike(held, wanted, claim.rounding) else "model output"


def behaves_alike(before: Mapping[str, Any], now: Mapping[str, Any], rounding: float) -> bool:
    """Compare two records of a model's outputs, as far as both have them."""
    for key in ("behaviour", "with_fixed_draws"):
        for one, other in zip(before.get(key) or (), now.get(key) or (), strict=False):
            if not math.isclose(
                float(one or 0), float(other or 0), rel_tol=rounding, abs_tol=rounding
            ):
                return False
    return True
