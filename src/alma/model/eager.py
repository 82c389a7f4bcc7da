"""Switch off the ways of running a model that hide its layers or refuse its gradient."""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from alma.model.assembly import is_parallel

_RECURRENT_CALL = re.compile(r"aten(::|\.)(lstm|gru|rnn_tanh|rnn_relu)\b")


@contextmanager
def running_plainly(model: nn.Module) -> Iterator[None]:
    """Run `model` eagerly, in one piece and on one device. The caller restores its attributes."""
    with ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing is slow
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(without_cudnn(is_recurrent(model)))
        # Checkpointing runs layers again in the backward pass, without their noise and repairs.
        replace(checkpoint, "CheckpointFunction", _NoCheckpoint)
        replace(checkpoint, "_checkpoint_without_reentrant_generator", lambda *_, **__: iter([0]))
        for module in model.modules():
            if is_parallel(module):
                vars(module)["forward"] = module.get_submodule("module").__call__
            if not isinstance(module, torch.jit.ScriptModule):
                _leave_inference_mode(module)
        yield


@contextmanager
def without_cudnn(recurrent: bool) -> Iterator[None]:
    """cuDNN differentiates `recurrent` layers only in training mode."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not recurrent
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


class _NoCheckpoint:
    @staticmethod
    def apply(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)


def is_recurrent(model: nn.Module) -> bool:
    for module in model.modules():
        graph = ""
        if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward"):
            graph = str(getattr(module, "inlined_graph", ""))
        elif isinstance(module, torch.fx.GraphModule):
            graph = module.code
        if isinstance(module, nn.RNNBase) or _RECURRENT_CALL.search(graph):
            return True
    return False


def _leave_inference_mode(module: nn.Module) -> None:
    """Replace weights made under `inference_mode` by copies, since autograd cannot use them."""
    stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers, vars(module))
    for store in stores:
        for name, value in store.items():
            if isinstance(value, torch.Tensor) and value.is_inference():
                copy = value.detach().clone()
                store[name] = nn.Parameter(copy, False) if store is stores[0] else copy
