"""An audit's finished batches at one eps: a file each, with perturbations and scores."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from alma.auditing.store import files, upgrade
from alma.auditing.store.run_store import RunStore
from alma.problem.scores import Scores
from alma.search.record import Record, total
from alma.serialising import from_plain, to_plain
from alma.tensor_files import read_metadata, read_tensors, write_tensors


class Shard(NamedTuple):
    name: str
    scores: Scores


def read_scores(path: Path) -> Scores:
    return Scores.from_named(upgrade.scores(read_tensors(path, without=["perturbation"])))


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
        self,
        scores: Scores,
        perturbation: Tensor | None,
        methods: Sequence[str],
        record: Record,
        name: str = "",
    ) -> None:
        """A universal attack's batches have no `perturbation` of their own."""
        name = name or f"perturbations/{self.number:02}-{int(scores.index[0]):09}.safetensors"
        tensors = scores.named()
        if perturbation is not None:
            tensors["perturbation"] = perturbation
        metadata = {
            "format": str(files.FORMAT),
            "methods": json.dumps(list(methods)),
            "record": json.dumps(to_plain(record)),
            "device": scores.score.device.type,
        }
        write_tensors(self.store.output(name), tensors, metadata)

    def write_shared(self, delta: Tensor, fitted: list[int], method: str, record: Record) -> None:
        tensors = {"perturbation": delta, "fitted_to": torch.tensor(fitted)}
        metadata = {"method": method, "record": json.dumps(to_plain(record))}
        write_tensors(self.store.output(self.universal), tensors, metadata)

    def __iter__(self) -> Iterator[Shard]:
        pattern = f"perturbations/{self.number:02}-{'[0-9]' * 9}.safetensors"
        last = None
        if self.with_unfinished and self.store.has(self.unfinished):
            last = read_scores(self.store.folder / self.unfinished)
        for path in sorted(self.store.folder.glob(pattern)):
            scores = read_scores(path)
            if last and torch.isin(scores.index, last.index).any():
                last = None  # it has been finished since
            yield Shard(f"perturbations/{path.name}", scores)
        if last:
            yield Shard(self.unfinished, last)

    def indices(self) -> list[int]:
        """Return the inputs that have a result."""
        return [index for shard in self for index in shard.scores.index.tolist()]

    def scores(self) -> Scores:
        """Return the figures in float64, in the order of the data."""
        whole = Scores.joined(shard.scores for shard in self)
        ordered = whole.rows(whole.index.argsort())
        return ordered.map(lambda values: values.double() if values.is_floating_point() else values)

    def methods(self) -> list[str]:
        """Return the method that won each input, in the order of the data."""
        found: dict[int, str] = {}
        for name, scores in self:
            found.update(zip(scores.index.tolist(), self.methods_of(name), strict=True))
        return [found[index] for index in sorted(found)]

    def methods_of(self, name: str) -> list[str]:
        return json.loads(read_metadata(self.store.folder / name)["methods"])

    def shared_method(self) -> str:
        return read_metadata(self.store.folder / self.universal)["method"]

    def record(self) -> Record:
        """Add up what the searches noted."""
        names = [shard.name for shard in self]
        if self.store.has(self.universal):
            names.append(self.universal)
        return total(map(self.record_of, names))

    def record_of(self, name: str) -> Record:
        metadata = upgrade.metadata(read_metadata(self.store.folder / name))
        return from_plain(Record, json.loads(metadata["record"]))

    def best_so_far(self) -> tuple[dict[int, Tensor], int]:
        """Return the perturbations of a batch that was cut short, and the steps that it had."""
        if not self.store.has(self.unfinished):
            return {}, 0
        indices = read_scores(self.store.folder / self.unfinished).index.tolist()
        deltas = zip(indices, self._perturbations_in(self.unfinished), strict=True)
        return dict(deltas), self.record_of(self.unfinished).steps

    def finder(self) -> Callable[[Sequence[int]], Tensor]:
        """Return a function that reads any inputs' perturbations, from their own files alone."""
        stored = list(self)
        index, owners = _owners(stored)

        def find(rows: Sequence[int]) -> Tensor:
            numbers = owners[torch.searchsorted(index, torch.tensor(rows))].unique().tolist()
            return self.perturbations(rows, [stored[number] for number in numbers])

        return find

    def perturbations(self, indices: Sequence[int], among: Iterable[Shard] = ()) -> Tensor:
        return self.holding(indices, among)(indices)

    def holding(
        self, indices: Sequence[int], among: Iterable[Shard] = ()
    ) -> Callable[[Sequence[int]], Tensor]:
        """Read these inputs' perturbations, and return a function that stacks any of them."""
        if self.store.has(self.universal):
            shared = self._perturbations_in(self.universal)
            return lambda _: shared
        found: dict[int, Tensor] = {}
        wanted = torch.tensor(indices)
        for name, scores in among or self:
            rows = torch.isin(scores.index, wanted)
            if rows.any():
                deltas = self._perturbations_in(name)[rows]
                found.update(zip(scores.index[rows].tolist(), deltas, strict=True))
        return lambda rows: torch.stack([found[index] for index in rows])

    def in_order(self) -> Iterator[tuple[list[int], Tensor]]:
        """Yield indices and their perturbations, in the order of the data."""
        stored = list(self)
        read = lru_cache(maxsize=1)(self._perturbations_in)
        is_shared = self.store.has(self.universal)
        taken = [0] * len(stored)  # after a resume, one shard's rows may lie among another's
        runs = _owners(stored)[1].unique_consecutive(return_counts=True)
        for owner, count in torch.stack(runs, 1).tolist():
            name, scores = stored[owner]
            rows = slice(taken[owner], taken[owner] + count)
            taken[owner] += count
            delta = read(self.universal) if is_shared else read(name)[rows]
            yield scores.index[rows].tolist(), delta

    def _perturbations_in(self, name: str) -> Tensor:
        return read_tensors(self.store.folder / name)["perturbation"]


def _owners(shards: Sequence[Shard]) -> tuple[Tensor, Tensor]:
    """Return all the inputs in order, and for each the number of the shard that holds it."""
    index, order = torch.cat([shard.scores.index for shard in shards]).sort()
    counts = torch.tensor([len(shard.scores) for shard in shards])
    return index, torch.repeat_interleave(counts)[order]
