"""An audit's finished batches at one eps: a file each, with perturbations and scores."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from alma.auditing.store import files
from alma.auditing.store.run_store import RunStore
from alma.search.record import Record, total
from alma.serialising import from_plain, to_plain
from alma.tensor_files import read_metadata, read_tensors, write_tensors

Shard = tuple[str, dict[str, Tensor]]


def read_scored(path: Path) -> dict[str, Tensor]:
    """Read all but the perturbations. A file with no scores is from when damage was the goal."""
    tensors = read_tensors(path, without=["perturbation"])
    damage, noise = tensors["damage"], tensors["noise_damage"]
    return {
        "score": damage,
        "clean_score": torch.zeros_like(damage),
        "noise_score": noise,
    } | tensors


@dataclass(frozen=True)
class Shards:
    store: RunStore
    number: int
    with_unfinished: bool = False
    """Whether the best so far of a batch that was cut short counts as a result."""

    @classmethod
    def at(cls, store: RunStore, eps: float) -> "Shards":
        """Return all that a report shows for one eps."""
        return cls(store, [*map(float, store.record()["identity"]["eps"])].index(eps), True)

    @property
    def universal(self) -> str:
        return f"perturbations/{self.number:02}-universal.safetensors"

    @property
    def result(self) -> str:
        return f"progress/{self.number:02}-result.json"

    @property
    def unfinished(self) -> str:
        return f"progress/{self.number:02}-unfinished.safetensors"

    def write(
        self, tensors: Mapping[str, Tensor], methods: Sequence[str], record: Record, name: str = ""
    ) -> None:
        name = name or f"perturbations/{self.number:02}-{int(tensors['index'][0]):09}.safetensors"
        metadata = {"format": str(files.FORMAT), "methods": json.dumps(list(methods))}
        metadata["record"] = json.dumps(to_plain(record))
        metadata["device"] = tensors["score"].device.type
        write_tensors(self.store.output(name), tensors, metadata)

    def write_shared(self, delta: Tensor, fitted: list[int], method: str, record: Record) -> None:
        tensors = {"perturbation": delta, "fitted_to": torch.tensor(fitted)}
        metadata = {"method": method, "record": json.dumps(to_plain(record))}
        write_tensors(self.store.output(self.universal), tensors, metadata)

    def __iter__(self) -> Iterator[Shard]:
        """Yield each file's name and its figures."""
        pattern = f"perturbations/{self.number:02}-{'[0-9]' * 9}.safetensors"
        last = None
        if self.with_unfinished and self.store.has(self.unfinished):
            last = read_scored(self.store.folder / self.unfinished)
        for path in sorted(self.store.folder.glob(pattern)):
            tensors = read_scored(path)
            if last and torch.isin(tensors["index"], last["index"]).any():
                last = None  # it has been finished since
            yield f"perturbations/{path.name}", tensors
        if last:
            yield self.unfinished, last

    def methods(self, name: str) -> list[str]:
        return json.loads(read_metadata(self.store.folder / name)["methods"])

    def shared_method(self) -> str:
        return read_metadata(self.store.folder / self.universal)["method"]

    def record(self) -> Record:
        """Add up what the searches noted. A batch from an earlier release has noted nothing."""
        names = [name for name, _ in self] + [self.universal] * self.store.has(self.universal)
        return total(map(self.record_of, names))

    def best_so_far(self) -> tuple[dict[int, Tensor], int]:
        """Return the perturbations of a batch that was cut short, and the steps that it had."""
        if not self.store.has(self.unfinished):
            return {}, 0
        tensors = read_tensors(self.store.folder / self.unfinished)
        deltas = zip(tensors["index"].tolist(), tensors["perturbation"], strict=True)
        return dict(deltas), self.record_of(self.unfinished).steps

    def record_of(self, name: str) -> Record:
        stored = read_metadata(self.store.folder / name).get("record", "{}")
        return from_plain(Record, json.loads(stored))

    def scores(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return the figures that every batch has, and the methods, in the order of the data."""
        parts: dict[str, list[Tensor]] = {"index": [torch.zeros(0)]}
        methods: list[str] = []
        for name, tensors in self:
            for key in tensors:
                parts.setdefault(key, []).append(tensors[key].to(torch.float64, copy=True))
            methods += self.methods(name)
        index, order = torch.cat(parts.pop("index")).long().sort()
        whole = {name: torch.cat(values) for name, values in parts.items()}
        scores = {
            name: values[order] for name, values in whole.items() if len(values) == len(order)
        }
        return scores | {"index": index}, [methods[row] for row in order.tolist()]

    def finder(self) -> Callable[[Sequence[int]], Tensor]:
        """Return a function that reads any inputs' perturbations, from their own files alone."""
        stored = [(name, tensors["index"]) for name, tensors in self]
        index, order = torch.cat([own for _, own in stored]).sort()
        owners = torch.repeat_interleave(torch.tensor([len(own) for _, own in stored]))[order]

        def find(rows: Sequence[int]) -> Tensor:
            numbers = owners[torch.searchsorted(index, torch.tensor(rows))].unique().tolist()
            names = [stored[number][0] for number in numbers]
            return self.perturbations(
                rows, [(n, read_scored(self.store.folder / n)) for n in names]
            )

        return find

    def perturbations(self, indices: Sequence[int], among: Iterable[Shard] = ()) -> Tensor:
        return self.holding(indices, among)(indices)

    def holding(
        self, indices: Sequence[int], among: Iterable[Shard] = ()
    ) -> Callable[[Sequence[int]], Tensor]:
        """Read these inputs' perturbations, and return a function that stacks any of them."""
        if self.store.has(self.universal):
            shared = read_tensors(self.store.folder / self.universal)["perturbation"]
            return lambda _: shared
        found, wanted = dict[int, Tensor](), torch.tensor(indices)
        for name, tensors in among or self:
            if (rows := torch.isin(tensors["index"], wanted)).any():
                pairs = tensors["index"][rows].tolist(), self._perturbations_in(name)[rows]
                found.update(zip(*pairs, strict=True))
        return lambda rows: torch.stack([found[index] for index in rows])

    def in_order(self) -> Iterator[tuple[list[int], Tensor]]:
        """Yield indices and their perturbations, in the order of the data."""
        names, stored = zip(*((name, tensors["index"]) for name, tensors in self), strict=True)
        read = lru_cache(maxsize=1)(self._perturbations_in)
        shared = self.perturbations([]) if self.store.has(self.universal) else None
        index = torch.cat(stored)
        owners = torch.repeat_interleave(torch.tensor([len(part) for part in stored]))
        taken = [0] * len(stored)  # after a resume, one shard's rows may lie among another's
        runs = owners[index.argsort()].unique_consecutive(return_counts=True)
        for owner, count in torch.stack(runs, 1).tolist():
            rows, taken[owner] = slice(taken[owner], taken[owner] + count), taken[owner] + count
            delta = read(names[owner])[rows] if shared is None else shared
            yield stored[owner][rows].tolist(), delta

    def _perturbations_in(self, name: str) -> Tensor:
        return read_tensors(self.store.folder / name)["perturbation"]
