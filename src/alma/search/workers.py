"""The processes that share one job. Outside `torchrun` there is one."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from alma.errors import AlmaError

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.rank :: self.count])

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor
        total = tensor.contiguous()
        distributed.all_reduce(total)
        return torch.empty_like(tensor).copy_(total)

    def wait(self) -> None:
        if self.count > 1:
            distributed.barrier()

    def from_leader(self, decide: Callable[[], Any]) -> Any:
        """Run `decide` on the first worker, and give everyone its answer, which must be JSON."""
        if self.count == 1:
            return decide()
        answer: dict[str, Any] = {}
        if self.leads:
            try:
                answer["value"] = decide()
            except AlmaError as error:
                answer["error"] = str(error)
        answer = json.loads(_broadcast(json.dumps(answer).encode()))
        if "error" in answer:
            raise AlmaError(answer["error"])
        return answer["value"]


def _broadcast(message: bytes) -> bytes:
    # Bytes in a tensor, because broadcast_object_list would unpickle what the network sends.
    length = torch.tensor([len(message)])
    distributed.broadcast(length, 0)
    content = torch.zeros(int(length), dtype=torch.uint8)
    if distributed.get_rank() == 0:
        content = torch.frombuffer(bytearray(message), dtype=torch.uint8)
    distributed.broadcast(content, 0)
    return content.numpy().tobytes()


@contextmanager
def launched_workers(device: torch.device) -> Iterator[Workers]:
    """Join the other processes that `torchrun` started, if it did."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield Workers()
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    # An optimiser imports this, and its default arguments keep any group that exists by then. The
    # group's threads would outlive the job, and can abort the process as Python exits.
    import_module("torch.distributed.nn")
    # A worker may wait hours for a slower one; torchrun ends them all when one dies.
    distributed.init_process_group(backend, timeout=timedelta(days=7))
    try:
        workers = Workers(distributed.get_rank(), distributed.get_world_size())
        yield workers
        # Once a machine's workers leave, its launcher waits only 300 s before it ends the rest.
        workers.wait()
    finally:
        distributed.destroy_process_group()
