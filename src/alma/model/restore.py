"""Prepare a user's model for an attack, and afterwards restore it and the global settings."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from alma.errors import AlmaError
from alma.model.eager import running_plainly
from alma.model.precision import deterministic_kernels, full_precision

_TURN = threading.RLock()


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """Make other threads wait, since they share the generators, the precision and warnings."""
    with _TURN:
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, and restore each module's own mode afterwards."""
    # A frozen TorchScript module has no mode.
    modes = [(m, m.training) for m in model.modules() if hasattr(m, "training")]
    if not any(training for _, training in modes):
        yield
        return
    try:
        set_mode(model, False)
        yield
    finally:
        for module, training in modes:  # parents first, each setting all below it
            if module.training != training:
                set_mode(module, training)


def set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train(training)  # and not just the flags, since a module may override train()
    except NotImplementedError:  # an exported program, which keeps the mode of its capture
        module.training = training
        for child in module.children():
            set_mode(child, training)


@contextmanager
def private_randomness(device: torch.device) -> Iterator[None]:
    """Restore the global generators of PyTorch, NumPy and Python afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    kind = device.type if accelerators else "cuda"
    with one_at_a_time(), torch.random.fork_rng(devices=accelerators, device_type=kind):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    with private_randomness(device or torch.device("cpu")):
        seed_torch(seed, device)
        yield


def seed_torch(seed: int, device: torch.device | None) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reach every device
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def borrowed(
    model: nn.Module, device: torch.device, copy_weights: bool = True
) -> Iterator[Callable[[], None]]:
    """Freeze `model` in evaluation mode, then undo that and whatever its `forward` changed.

    Yields a function to call after the first passes. It frees the backup of each weight that those
    passes did not change, so that a long job does not hold the model twice.
    """
    if is_unbuilt(model):
        raise AlmaError("The model's lazy layers have no weights yet. Load them (--weights).")
    copies: list[tuple[Tensor, Tensor]] = []

    def settle() -> None:
        copies[:] = [(now, saved) for now, saved in copies if not torch.equal(now.cpu(), saved)]

    def restore_weights() -> None:
        settle()
        for weight, saved in copies:
            weight.copy_(saved)

    with ExitStack() as undo:
        undo.enter_context(one_at_a_time())
        # The caller may be inside no_grad, inference_mode or autocast; attacks need none of them.
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(full_precision(device))
        undo.enter_context(deterministic_kernels(device))
        undo.enter_context(private_randomness(device))
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))  # seeding reaches only that device
        for module in model.modules():
            _remember_attributes(module, undo)
        undo.enter_context(running_plainly(model))
        for buffer in model.buffers():
            undo.callback(_restore_values, buffer, buffer.detach().clone())
        undo.callback(restore_weights)
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            undo.callback(setattr, parameter, "data", parameter.data)
            if copy_weights:
                copies.append((parameter.data, parameter.data.to("cpu", copy=True)))
            parameter.requires_grad_(False)
        undo.enter_context(evaluating(model))
        yield settle


def is_unbuilt(model: nn.Module) -> bool:
    """Whether some lazy layer has been neither called nor loaded."""
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _remember_attributes(module: nn.Module, undo: ExitStack) -> None:
    attributes = vars(module)
    if isinstance(module, LazyModuleMixin):  # its first call changes its class
        undo.callback(setattr, module, "__class__", type(module))
    undo.callback(_refill, attributes, dict(attributes))
    for value in attributes.values():
        if isinstance(value, dict | list) and len(value) < 10_000:
            undo.callback(_refill, value, (dict if isinstance(value, dict) else list)(value))
        elif isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())


def _refill(container: dict[Any, Any] | list[Any], saved: Any) -> None:
    if _identities(container) == _identities(saved):
        return  # nothing to undo, and a frozen dictionary would refuse to be written
    if isinstance(container, list):
        container[:] = saved
    else:
        container.clear()
        container.update(saved)


def _identities(container: dict[Any, Any] | list[Any]) -> list[tuple[Any, int]]:
    members = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(member)) for key, member in members]


def _restore_values(buffer: Tensor, saved: Tensor) -> None:
    if buffer.grad_fn is not None:
        buffer.detach_()
    if buffer.layout == torch.strided and not torch.equal(buffer, saved):
        buffer.detach().resize_as_(saved).copy_(saved)
