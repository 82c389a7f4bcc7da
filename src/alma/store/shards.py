"""An audit's finished batches at one eps: a file each, with perturbations and scores."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from alma.store import files
from alma.store.run_store import RunStore

Shard = tuple[str, dict[str, Tensor]]


def read_scored(path: Path) -> dict[str, Tensor]:
    """Read a file of results. One without scores is from before there were other goals."""
    tensors = files.read_tensors(path)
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

    @property
    def universal(self) -> str:
        return f"perturbations/{self.number:02}-universal.safetensors"

    @property
    def result(self) -> str:
        return f"progress/{self.number:02}-result.json"

    def write(
        self, tensors: Mapping[str, Tensor], methods: Sequence[str], further: int = 0
    ) -> None:
        name = f"perturbations/{self.number:02}-{int(tensors['index'][0]):09}.safetensors"
        metadata = {"format": str(files.FORMAT), "methods": json.dumps(list(methods))}
        metadata["further_steps"] = str(max(further, self.further_steps([name])))
        files.write_tensors(self.store.output(name), tensors, metadata)

    def __iter__(self) -> Iterator[Shard]:
        """Yield each file's name and its tensors, which are mapped until they are used."""
        pattern = f"perturbations/{self.number:02}-{'[0-9]' * 9}.safetensors"
        for path in sorted(self.store.folder.glob(pattern)):
            yield f"perturbations/{path.name}", read_scored(path)

    def methods(self, name: str) -> list[str]:
        return json.loads(files.read_metadata(self.store.folder / name)["methods"])

    def further_steps(self, names: Iterable[str] | None = None) -> int:
        """Return the most steps that an input took after the search's own budget."""
        names = (name for name, _ in self) if names is None else filter(self.store.has, names)
        stored = (files.read_metadata(self.store.folder / name) for name in names)
        return max((int(each.get("further_steps", 0)) for each in stored), default=0)

    def scores(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return everything but the perturbations, in the order of the data."""
        parts: dict[str, list[Tensor]] = {"index": [torch.zeros(0)]}
        methods: list[str] = []
        for name, tensors in self:
            for key in tensors.keys() - {"perturbation"}:
                parts.setdefault(key, []).append(tensors[key].to(torch.float64, copy=True))
            methods += self.methods(name)
        index, order = torch.cat(parts.pop("index")).long().sort()
        scores = {name: torch.cat(values)[order] for name, values in parts.items()}
        return scores | {"index": index}, [methods[row] for row in order.tolist()]

    def perturbations(self, indices: Sequence[int], among: Iterable[Shard] = ()) -> Tensor:
        return self.holding(indices, among)(indices)

    def holding(
        self, indices: Sequence[int], among: Iterable[Shard] = ()
    ) -> Callable[[Sequence[int]], Tensor]:
        """Read these inputs' perturbations, and return a function that stacks any of them."""
        if self.store.has(self.universal):
            shared = files.read_tensors(self.store.folder / self.universal)["perturbation"]
            return lambda _: shared
        found, wanted = dict[int, Tensor](), torch.tensor(indices)
        for _, tensors in among or self:
            rows = torch.isin(tensors["index"], wanted)
            pairs = tensors["index"][rows].tolist(), tensors["perturbation"][rows]
            found.update(zip(*pairs, strict=True))
        return lambda rows: torch.stack([found[index] for index in rows])

    def in_order(self) -> Iterator[tuple[list[int], Tensor]]:
        """Yield indices and their perturbations, in the order of the data."""
        stored = [tensors for _, tensors in self]
        shared = self.perturbations([]) if self.store.has(self.universal) else None
        index = torch.cat([tensors["index"] for tensors in stored])
        owners = torch.repeat_interleave(torch.tensor([len(part["index"]) for part in stored]))
        taken = [0] * len(stored)  # after a resume, one shard's rows may lie among another's
        runs = owners[index.argsort()].unique_consecutive(return_counts=True)
        for owner, count in torch.stack(runs, 1).tolist():
            rows, taken[owner] = slice(taken[owner], taken[owner] + count), taken[owner] + count
            delta = stored[owner]["perturbation"][rows] if shared is None else shared
            yield stored[owner]["index"][rows].tolist(), delta
