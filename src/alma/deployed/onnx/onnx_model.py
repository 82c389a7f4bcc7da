"""The module that stands for an ONNX file."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from onnx import ModelProto
from torch import Tensor

from alma.deployed.onnx.batches import in_parts, parts_of
from alma.deployed.onnx.comparison import (
    agree_throughout,
    are_alike,
    first_difference,
    on_and_around,
)
from alma.deployed.onnx.draws import Draws
from alma.deployed.onnx.interface import Interface
from alma.deployed.onnx.program import Program
from alma.deployed.onnx.protos import has_halves
from alma.deployed.onnx.runtime import Runtime
from alma.deployed.onnx.tensors import Unsupported
from alma.deployed.onnx.widening import widen
from alma.errors import tolerating
from alma.model.served import Checked, Closed, Served

_IN_TURN = (
    "Its graph is tied to batches of {}, so the search runs it for each in turn, with no taps."
)
_DRIFTS = (
    "Each node agrees with ONNX Runtime, but their rounding adds up to a visible difference. "
    "So the search asks ONNX Runtime which of two changes is worse."
)


@dataclass(frozen=True)
class Deployment:
    """The file as ONNX Runtime runs it. As a function, it needs no PyTorch form."""

    model: ModelProto
    digest: bytes
    interface: Interface
    runtime: Runtime | None
    """None if ONNX Runtime refuses the file."""

    def run(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        assert self.runtime is not None
        return self.runtime.run(feeds, self.interface.output_names)

    def __call__(self, inputs: Any) -> Any:
        inputs = torch.as_tensor(inputs)
        given, count = self.interface.fed(inputs)
        outputs = in_parts(self.run, {self.interface.input.name: given}, count)
        return self.interface.returned(outputs, inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def by_queries(cause: str) -> str:
    return (
        f"The graph has {cause}. So alma has no gradient of it, and searches by queries, which is "
        "a weaker attack. For a full one, give the model that it was exported from."
    )


class OnnxModel(Served):
    """`served` is ONNX Runtime. `forward` runs the graph's nodes, which are this module's children.

    Where ONNX Runtime refuses the file, both are the latter.
    """

    OWN_NAMES = ("deployment", "program", "draws", "contents", "widened_for", "training")
    """Beside the class's attributes, what no node may be called."""

    def __init__(
        self, deployment: Deployment, program: Program, draws: Draws, is_exact: bool
    ) -> None:
        super().__init__()
        self.deployment = deployment
        self.program = program
        self.draws = draws
        self.is_exact = is_exact
        self.widened_for: torch.Size | None = None
        """The shape of an input for which a graph with a fixed batch takes any batch at once."""
        # The weights alone do not tell two graphs apart.
        self.register_buffer("contents", torch.tensor(list(deployment.digest), dtype=torch.uint8))
        for step in program.layers():
            self.add_module(step.name, step.node)

    def forward(self, inputs: Tensor) -> Any:
        feeds, count = self._feeds(inputs)
        return self.deployment.interface.returned(self._computed(feeds, count, inputs), inputs)

    @torch.no_grad()
    def served(self, inputs: Tensor) -> Any:
        if self.deployment.runtime is None:
            return self.forward(inputs)
        feeds, count = self._feeds(inputs)
        outputs = in_parts(self.deployment.run, feeds, count)
        return self.deployment.interface.returned(outputs, inputs)

    def _feeds(self, inputs: Tensor) -> tuple[dict[str, Tensor], int]:
        """Return the graph's input and its random draws, and how many batches they hold."""
        interface = self.deployment.interface
        given, count = interface.fed(inputs)
        feeds = {interface.input.name: given}
        return feeds | self.draws.made(self.program, feeds, count), count

    def _computed(self, feeds: Mapping[str, Tensor], count: int, inputs: Tensor) -> list[Tensor]:
        if inputs.shape[1:] == self.widened_for:
            return self.program.run(feeds)
        return in_parts(self.program.run, feeds, count)

    @torch.no_grad()
    def checked(self, inputs: Tensor) -> Checked:
        checked = self._copy()
        notes: tuple[str, ...] = ()
        if self.deployment.runtime is not None:
            batches = on_and_around(inputs)
            trials = [feeds for batch in batches for feeds in parts_of(*self._feeds(batch))]
            if not agree_throughout(self.program, self.deployment.run, trials):
                if cause := first_difference(self.program, self._exposed(), trials, self._halves):
                    return Checked(self._closed(), warnings=(by_queries(cause),))
                checked.is_exact = False
                notes = (_DRIFTS,) if self.is_exact else ()
        batch = self.deployment.interface.batch
        if batch is None or self.widened_for == inputs.shape[1:]:
            return Checked(checked, notes)
        if widened := checked._widened(inputs):
            return Checked(widened, notes)
        return Checked(checked, (*notes, _IN_TURN.format(batch)))

    @property
    def _halves(self) -> bool:
        return has_halves(self.deployment.model)

    def _exposed(self) -> Runtime:
        names = [name for step in self.program.steps for name in step.outputs]
        return Runtime(self.deployment.model, self.draws.types, names)

    def _closed(self) -> Closed:
        deployment = self.deployment
        if self.draws.types:  # without the form, the runtime must make its own
            deployment = replace(deployment, runtime=Runtime(deployment.model))
        return Closed(deployment, deployment.digest)

    def _copy(self) -> Self:
        """Return a module that shares only the weights with this one."""
        weights = (*self.parameters(), *self.buffers())
        return copy.deepcopy(self, {id(weight): weight for weight in weights})

    def _widened(self, inputs: Tensor) -> Self | None:
        """Return a copy that takes any batch at once, if it then gives what it gave in parts."""
        batch = self.deployment.interface.batch
        assert batch is not None
        if not self.deployment.interface.has_batch_axis:
            return None
        widened = self._copy()
        rows = torch.cat(on_and_around(inputs))
        feeds, count = self._feeds(rows[torch.arange(max(len(rows), 3 * batch)) % len(rows)])
        expected = in_parts(self.program.run, feeds, count)
        # A graph that cannot be widened fails in any of these ways, and is then run in parts.
        with tolerating(RuntimeError, ValueError, IndexError, Unsupported):
            widen(widened.program, parts_of(feeds, count)[0], feeds)
            if are_alike(widened.program.run(feeds), expected, self.is_exact):
                widened.widened_for = inputs.shape[1:]
                return widened
        return None
