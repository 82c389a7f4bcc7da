"""An audit's finished batches at one eps: a file each, with perturbations and scores."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma.store import files
from alma.store.run_store import RunStore

Shard = tuple[str, dict[str, Tensor]]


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

    def write(self, tensors: Mapping[str, Tensor], methods: Sequence[str]) -> None:
        name = f"perturbations/{self.number:02}-{int(tensors['index'][0]):09}.safetensors"
        metadata = {"format": str(files.FORMAT), "methods": json.dumps(list(methods))}
        files.write_tensors(self.store.output(name), tensors, metadata)

    def __iter__(self) -> Iterator[Shard]:
        """Yield each file's name and its tensors, which are mapped until they are used."""
        pattern = f"perturbations/{self.number:02}-{'[0-9]' * 9}.safetensors"
        for path in sorted(self.store.folder.glob(pattern)):
            tensors = files.read_tensors(path)
            damage, noise = tensors["damage"], tensors["noise_damage"]
            # A shard without scores is from before there were other goals.
            older = {"score": damage, "clean_score": torch.zeros_like(damage), "noise_score": noise}
            yield f"perturbations/{path.name}", older | tensors

    def scores(self) -> tuple[dict[str, Tensor], list[str]]:
        """Return everything but the perturbations, in the order of the data."""
        parts: dict[str, list[Tensor]] = {"index": [torch.zeros(0)]}
        methods: list[str] = []
        for name, tensors in self:
            for key in tensors.keys() - {"perturbation"}:
                parts.setdefault(key, []).append(tensors[key].to(torch.float64, copy=True))
            methods += json.loads(files.read_metadata(self.store.folder / name)["methods"])
        index, order = torch.cat(parts.pop("index")).long().sort()
        scores = {name: torch.cat(values)[order] for name, values in parts.items()}
        return scores | {"index": index}, [methods[row] for row in order.tolist()]

    def perturbations(self, indices: Sequence[int], among: Iterable[Shard] = ()) -> Tensor:
        if self.store.has(self.universal):
            return files.read_tensors(self.store.folder / self.universal)["perturbation"]
        found, wanted = {}, set(indices)
        for _, tensors in among or self:
            for row, index in enumerate(tensors["index"].tolist()):
                if index in wanted:
                    found[index] = tensors["perturbation"][row].clone()
        return torch.stack([found[index] for index in indices])
