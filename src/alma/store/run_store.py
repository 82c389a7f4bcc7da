"""The run folder: who owns it, and the batches that are finished in it."""

import csv
import io
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from alma.errors import AlmaError
from alma.results.plain import from_plain, to_plain
from alma.store import files as storage

T = TypeVar("T")

FORMAT = 1
RUN_FILE = "run.json"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
TABLE_FILE = "images.csv"
EXAMPLES_FILE = "examples.safetensors"

_NUMBERED = "[0-9][0-9]-*"
_REPORTED = (SUMMARY_FILE, REPORT_FILE, EXAMPLES_FILE, f"progress/{_NUMBERED}")
_AUDIT = (*_REPORTED, TABLE_FILE, f"perturbations/{_NUMBERED}", f"png/{_NUMBERED}/*.png")
DEFENCE_AUDITS = ("before", "after", "before-universal", "after-universal")
_FILES = {
    "audit": _AUDIT,
    "compare": (*_REPORTED, TABLE_FILE, "table.csv", f"figures/{_NUMBERED}"),
    "defend": (
        *_REPORTED,
        "defence.json",
        "filters.safetensors",
        *(f"{audit}/{pattern}" for audit in DEFENCE_AUDITS for pattern in (RUN_FILE, *_AUDIT)),
    ),
    "train": ("config.json", "model.safetensors", "training-state.safetensors"),
}
"""What each kind of run writes. Overwriting removes these, and never anything else."""


def claim(
    folder: Path,
    kind: str,
    identity: Mapping[str, Any],
    overwrite: bool,
    behaviour: Sequence[float] = (),
) -> None:
    """Make `folder` this run's, unless it holds something else.

    `behaviour` is compared up to rounding. It catches a model whose code changed but whose weights
    did not, for which old results would be wrong.
    """
    wanted = {"format": FORMAT, "kind": kind, "identity": identity, "behaviour": behaviour}
    wanted = json.loads(json.dumps(to_plain(wanted)))
    if folder.exists() and not folder.is_dir():
        raise AlmaError(f"{folder} is a file. Give a folder for the results.")
    try:
        held = storage.read_json(folder / RUN_FILE, FORMAT) if (folder / RUN_FILE).exists() else {}
    except AlmaError:
        if not overwrite:
            raise
        held = {}
    difference = _difference(held, wanted)
    if held.get("kind") in ("train", "defend") and held["kind"] != kind:
        raise AlmaError(f"{folder} holds a model from `alma {held['kind']}`. Choose another --out.")
    if not overwrite and held and not difference:
        return
    if not overwrite and any(_contents(folder)):
        what = (
            f"a different run (another {difference})" if held else "files that alma did not write"
        )
        raise AlmaError(f"{folder} holds {what}. Choose another --out, or add --overwrite.")
    for pattern in {*_FILES.get(held.get("kind", ""), ()), *_FILES[kind]}:
        for path in folder.glob(pattern):
            if path.is_file():
                path.unlink()
    storage.write_json(folder / RUN_FILE, wanted)


def _contents(folder: Path) -> Iterator[Path]:
    for path in folder.glob("*"):
        if path.name != ".DS_Store" and path.suffix != storage.UNFINISHED:
            yield path


def _difference(held: dict[str, Any], wanted: dict[str, Any]) -> str:
    if held.get("kind") != wanted["kind"]:
        return "command"
    for key, value in wanted["identity"].items():
        if held.get("identity", {}).get(key) != value:
            return str(key)
    return "" if behaves_alike(held.get("behaviour", ()), wanted["behaviour"]) else "model output"


def behaves_alike(before: Sequence[Any], now: Sequence[Any]) -> bool:
    """Compare two stored lists of outputs, up to the rounding of another device."""
    pairs = ((float(a or 0), float(b or 0)) for a, b in zip(before, now, strict=False))
    return all(math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-3) for a, b in pairs)


def copy_run(source: Path, target: Path, overwrite: bool) -> None:
    if source.resolve() == target.resolve():
        return
    run = storage.read_json(source / RUN_FILE, FORMAT)
    # A saved copy replaces the same run whole, since its batches may be cut differently.
    claim(target, run["kind"], run["identity"], overwrite, run["behaviour"])
    claim(target, run["kind"], run["identity"], True, run["behaviour"])
    for pattern in _FILES[run["kind"]]:
        for path in source.glob(pattern):
            (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / path.relative_to(source))


def kind_of(folder: Path) -> str:
    if not (folder / RUN_FILE).is_file():
        raise AlmaError(
            f"{folder} is not a run folder. Give the --out folder of an earlier command."
        )
    return str(storage.read_json(folder / RUN_FILE, FORMAT).get("kind"))


def write_result(path: Path, result: Any) -> None:
    storage.write_json(path, {"format": FORMAT} | to_plain(result))


def read_result(path: Path, kind: type[T]) -> T:
    try:
        return from_plain(kind, storage.read_json(path, FORMAT))
    except (TypeError, KeyError) as error:
        raise AlmaError(f"{path} lacks some of its entries. Delete it, and run again.") from error


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV in which a spreadsheet takes every name as text."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    csv.writer(text).writerow(header)
    writer.writerows([_as_text(v) if isinstance(v, str) else v for v in row] for row in rows)
    storage.write_bytes(path, text.getvalue().encode())


def _as_text(cell: str) -> str:
    return "'" + cell if cell[:1] in ("\t", "\r") or cell.lstrip()[:1] in set("=+-@") else cell


@dataclass(frozen=True)
class Shards:
    """The finished batches at one eps: a file each, with perturbations and scores."""

    folder: Path
    number: int

    @property
    def universal_file(self) -> Path:
        return self.folder / "perturbations" / f"{self.number:02}-universal.safetensors"

    def write(self, tensors: Mapping[str, Tensor], methods: Sequence[str]) -> None:
        name = f"{self.number:02}-{int(tensors['index'][0]):09}.safetensors"
        metadata = {"format": str(FORMAT), "methods": json.dumps(list(methods))}
        storage.write_tensors(self.folder / "perturbations" / name, tensors, metadata)

    def scores(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return everything but the perturbations, in the order of the data."""
        parts: dict[str, list[Any]] = {"index": []}
        methods: list[str] = []
        for file in self._files():
            for name in set(file.keys()) - {"perturbation"}:
                parts.setdefault(name, []).extend(file.get_tensor(name).tolist())
            methods += json.loads(file.metadata()["methods"])
        index, order = torch.tensor(parts.pop("index"), dtype=torch.long).sort()
        scores = {name: torch.tensor(v, dtype=torch.float64)[order] for name, v in parts.items()}
        return scores | {"index": index}, [methods[row] for row in order.tolist()]

    def perturbations(self, indices: Sequence[int]) -> Tensor:
        if self.universal_file.exists():
            return storage.read_tensors(self.universal_file)["perturbation"]
        found, wanted = {}, set(indices)
        for file in self._files():
            for row, index in enumerate(file.get_tensor("index").tolist()):
                if index in wanted:
                    found[index] = file.get_slice("perturbation")[row : row + 1].clone()
        return torch.cat([found[index] for index in indices])

    def _files(self) -> Iterator[Any]:
        for path in sorted(self.folder.glob(f"perturbations/{self.number:02}-[0-9]*.safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    yield file
            except SafetensorError as error:
                raise AlmaError(
                    f"{path} is damaged. Delete it, and run the audit again."
                ) from error
