"""A device that computes on the CPU, and is as strict as a GPU about where tensors live.

`pytest --device simulated` runs on it. It shows tensors left on the host, and counts the times
that the host would wait. It says nothing about CUDA's kernels, rounding or speed.
"""

import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "simulated"
aten = torch.ops.aten
waits = Counter()
"""For each line of alma: how often it read from the device, or wrote to it."""

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}


class Simulated(torch.Tensor):
    """Its storage is empty, and names the host's storage that has the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy


def _on_host(tensor):
    if not isinstance(tensor, Simulated):
        return torch.device("cpu") if isinstance(tensor, torch.device) else tensor
    view = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().values, *view)


def _on_device(tensor, given):
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    made = torch.Tensor._make_wrapper_subclass(
        Simulated, *layout, dtype=tensor.dtype, device=f"{NAME}:0"
    )
    for source in given:
        if source.untyped_storage().values is tensor.untyped_storage():
            torch._functionalize_unsafe_set(made, source)
    made.untyped_storage().values = tensor.untyped_storage()
    return made


def _run(func, *args, **kwargs):
    kind, tensors = (
        func.overloadpacket,
        [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)],
    )
    given = [tensor for tensor in tensors if isinstance(tensor, Simulated)]
    strays = [tensor for tensor in tensors if tensor.is_cpu and (tensor.ndim or kind is aten.copy_)]
    leaves = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    copies = kind is aten.copy_ or (kind in _INDEXING and not args[0].is_cpu)
    if (strays and not copies) or kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
    masks = kind in _INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
    if strays or masks or kind in _READING or (leaves and kind is aten._to_copy):
        ours = [f for f in traceback.extract_stack() if "alma" in Path(f.filename).parts[-4:]]
        waits[f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else ""] += 1
    host = tree_map(_on_host, (args, kwargs))
    result = func(*host[0], **host[1])
    for target, written in zip(tree_leaves((args, kwargs)), tree_leaves(host), strict=True):
        if func._schema.is_mutable and torch.is_tensor(result) and written is result:
            if (result.shape, result.stride()) != (target.shape, target.stride()):
                target.data = _on_device(result, ())
            return target
    if leaves:
        return result
    return tree_map(lambda t: _on_device(t, given) if torch.is_tensor(t) else t, result)


class _Module(backend_registration._DummyBackendModule):
    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed + 1)  # as CUDA draws other numbers than a CPU

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def register():
    """Add the device to this process, for good."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    register.library = library = torch.library.Library("aten", "IMPL")
    makers = aten.empty.memory_format, aten.empty_strided.default
    for maker in (*makers, aten.arange.start_out, aten.copy_.default):
        library.impl(maker, lambda *a, func=maker, **k: _run(func, *a, **k), "PrivateUse1")
