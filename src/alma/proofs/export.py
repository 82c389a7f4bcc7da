"""Export a model, and refuse it wherever the export could differ from a real pass."""

import copy
import io
import itertools
import logging
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table

from alma.model import Autoencoder
from alma.model.feeding import has_rows
from alma.model.restore import borrowed
from alma.proofs.aliasing import hidden_write, require_declared_views
from alma.proofs.call_log import Calls
from alma.proofs.refusals import refusal, refusing

End = Callable[[Autoencoder, Tensor], Tensor]
"""Runs a model on some inputs, and returns what is to be bounded."""

aten = torch.ops.aten
_WRITTEN_OUT = (
    *(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input),
    *(aten.lstm_cell.default, aten.gru_cell.default, aten.hardsigmoid.default),
    *(aten.hardswish.default, aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim),
    *(aten.mse_loss.default, aten.l1_loss.default, aten.linalg_norm.default),
    aten.einsum.default,  # which may add up its constant first, and so rounds unlike a product
)


def reconstruction(model: Autoencoder, inputs: Tensor) -> Tensor:
    return model.run(inputs)[0]


def export(model: Autoencoder, inputs: Tensor, end: End) -> Any:
    """Return the program of `end`, with hooks written out and nothing done in place."""
    _require_plain(model)
    with borrowed(model.module, inputs.device), torch.no_grad():
        end(model, inputs)  # the first pass may look at values, to find the reconstruction
        real = _real_calls(model, inputs, end)
        exported = Calls(real.passed_on)
        try:
            with refusing("torch.export cannot read the model"), _quiet():
                program = torch.export.export(
                    _Logged(model, end, exported), (inputs.clone(),), strict=False
                )
                require_declared_views(program.graph)
                known = decomposition_table | dict(torch.export.default_decompositions().items())
                table = {each: known[each] for each in _WRITTEN_OUT if each in known}
                with torch.backends.mkldnn.flags(enabled=False):  # or an LSTM stays one kernel
                    program = program.run_decompositions(table)
        finally:  # also where the model caught the error itself, and took another path
            if exported.failed:
                raise refusal(
                    f"the model calls {exported.failed[0]}, which needs a tensor's values, "
                    "as a branch on the data does"
                )
    for ours, theirs in itertools.zip_longest(real.made, exported.made, fillvalue=("nothing",)):
        if ours != theirs:
            raise refusal(f"a real pass calls {ours[0]}, and an exported one does otherwise")
    writes = itertools.zip_longest(real.writes, exported.writes, fillvalue=set[int]())
    for reached, in_graph in writes:
        if reached != in_graph:
            raise hidden_write(real.made[max(reached ^ in_graph)][0])
    for spec in program.graph_signature.output_specs:
        if spec.target is not None:
            raise refusal(f"the model changes {spec.target.removeprefix('module.')} as it runs")
    return program


class _Logged(nn.Module):
    def __init__(self, model: Autoencoder, end: End, calls: Calls) -> None:
        super().__init__()
        # A copy, because the wrapper would keep the stand-in tensors of the export.
        self.module, self.run, self.calls = model.module, partial(end, copy.copy(model)), calls

    def forward(self, inputs: Tensor) -> Tensor:
        with self.calls:
            return self.run(inputs)


def _real_calls(model: Autoencoder, inputs: Tensor, end: End) -> Calls:
    """Run the model, and refuse it if the pass leaves anything behind for the next one."""
    before = _state(model.module)
    with Calls() as calls:
        end(model, inputs)
    for name, now in _state(model.module).items():
        old = before.get(name)
        # A tensor that is only written, such as a kept latent, cannot reach a later pass.
        carried = isinstance(old, Tensor) and old is not now and id(old) in calls.read
        if carried or (isinstance(now, str) and old != now):
            raise refusal(f"the model changes {name} as it runs")
    if (".data",) in calls.made:  # an edit through it would be left out of the graph
        raise refusal("the model uses a tensor's .data", "Use .detach() in its place.")
    return calls


def _state(model: nn.Module) -> dict[str, Any]:
    """Return the attributes and generators that a graph would take for constants."""
    state: dict[str, Any] = {
        f"{path}.{name}".lstrip("."): value if isinstance(value, Tensor) else repr(value)
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if isinstance(value, int | float | Tensor)
    }
    state["the state of Python's random numbers"] = repr(random.getstate())
    return state | {"the state of NumPy's random numbers": repr(np.random.get_state())}


def _require_plain(model: Autoencoder) -> None:
    """Refuse a model that may do more to an input than one watched export of `run` shows."""
    for name, value in model.arguments.items():
        if has_rows(value):  # the graph would hold the first input's
            raise refusal(
                f"the argument {name!r} differs from input to input",
                "Prove each group of inputs by itself, with a module that holds its value.",
            )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise refusal(
            "the model is TorchScript, whose calls cannot be watched", "Give it unscripted."
        )
    shared = torch.nn.modules.module
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        raise refusal("a global forward hook is registered", "Remove it for the proof.")
    if model.has_own_call:
        raise refusal(
            "the Autoencoder wrapper has a hook or a forward of its own",
            "Move that into the module that it wraps.",
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints its graph and its log, which would bury the refusal."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
