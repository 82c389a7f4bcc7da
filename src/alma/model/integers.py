"""Give a quantised model the gradient of a float copy, while it computes as it is deployed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from alma.model.nested import map_tensors, tensors_in

_QUANTISING = ("quantize_per_tensor", "quantize_per_channel", "quantize_per_tensor_dynamic")
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, *_: a + b,
    "add_scalar": lambda a, b, *_: a + b,
    "mul": lambda a, b, *_: a * b,
    "mul_scalar": lambda a, b, *_: a * b,
    "matmul": lambda a, b, *_: a @ b,
    "cat": lambda parts, dim=0, *_: torch.cat(parts, dim),
    "sigmoid": lambda x, *_: x.sigmoid(),
    "softmax": lambda x, dim, *_: x.softmax(dim),
    "relu6": lambda x, *_: functional.relu6(x),
    "hardswish": lambda x, *_: functional.hardswish(x),
    "leaky_relu": lambda x, slope, *_: functional.leaky_relu(x, slope),
    "elu": lambda x, scale, zero, alpha=1.0, *_: functional.elu(x, alpha),
    "layer_norm": lambda x, shape, w, b, eps, *_: functional.layer_norm(x, shape, w, b, eps),
    "group_norm": lambda x, groups, w, b, eps, *_: functional.group_norm(x, groups, w, b, eps),
    "instance_norm": lambda x, w, b, eps, *_: functional.instance_norm(
        x, None, None, w, b, eps=eps
    ),
}


def is_quantised(model: nn.Module) -> bool:
    """Whether some layer keeps integer weights, as `torch.ao.quantization` leaves them."""
    return any(map(_is_integer_layer, model.modules()))


def _is_integer_layer(module: Any) -> bool:
    kind = module._c._type().qualified_name() if _is_script(module) else type(module).__module__
    return "torch.ao.nn." in kind and ".quantized." in kind and ".reference." not in kind


def _is_script(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def gradient_note(model: nn.Module) -> str:
    layers = [module for module in model.modules() if _is_integer_layer(module)]
    start = "It is quantised to integers, and is scored as it runs."
    if any(_is_script(m) or hasattr(m, "_all_weight_values") for m in layers):
        return f"{start} Its scripted or recurrent integer layers give no gradient."
    return f"{start} Its gradient is that of a float copy of each layer."


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, copy: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class FloatGradients(TorchFunctionMode):
    """Keep, for each integer tensor, what a float copy of the model has in its place."""

    def __init__(self) -> None:
        super().__init__()
        self._floats = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_kernel = getattr(func, "_qualified_op_name", "").startswith("quantized::")
        with torch._C.DisableTorchFunction():  # other modes would take this for the model's work
            given = list(tensors_in((args, kwargs)))
            if is_kernel or name in _QUANTISING or any(t.is_quantized for t in given):
                floats = map_tensors(self._float_of, (args, kwargs))
                plain = map_tensors(lambda t: t.detach() if t.requires_grad else t, (args, kwargs))
                result = func(*plain[0], **plain[1])
                if _carries_values(result) and any(t.requires_grad for t in tensors_in(floats)):
                    copy = _in_floats(name, is_kernel, func, *floats)
                    return result if copy is None else self._joined(result, copy)
                return result
        return func(*args, **kwargs)

    def _float_of(self, tensor: Tensor) -> Tensor:
        if not tensor.is_quantized:
            return tensor
        return self._floats[tensor].clone() if tensor in self._floats else tensor.dequantize()

    def _joined(self, result: Any, copies: Any) -> Any:
        remaining = tensors_in(copies)

        def join(tensor: Tensor) -> Tensor:
            copy = next(remaining)
            if not tensor.is_quantized:
                return _WithGradientOf.apply(copy, tensor) if tensor.is_floating_point() else tensor
            self._floats[tensor] = _clipped(copy, tensor)
            return tensor

        return map_tensors(join, result)


def _carries_values(result: Any) -> bool:
    return any(t.is_quantized or t.is_floating_point() for t in tensors_in(result))


def _clipped(copy: Tensor, quantised: Tensor) -> Tensor:
    """Values beyond the integers' range do not move."""
    if quantised.qscheme() != torch.per_tensor_affine:
        return copy
    limits, scale, zero = (
        torch.iinfo(quantised.dtype),
        quantised.q_scale(),
        quantised.q_zero_point(),
    )
    return copy.clamp((limits.min - zero - 0.5) * scale, (limits.max - zero + 0.5) * scale)


def _in_floats(name: str, is_kernel: bool, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return what an operation gives for floats, or None where that is not known."""
    if name in (*_QUANTISING, "dequantize"):
        return args[0]
    if not is_kernel:
        return func(*args, **kwargs)
    name = name.removesuffix("_fp16").removesuffix("_dynamic")
    if name.endswith("_relu") and name != "leaky_relu":
        inner = _in_floats(name.removesuffix("_relu"), is_kernel, func, args, kwargs)
        return None if inner is None else inner.relu()
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*args, *kwargs.values())
    if name.startswith("batch_norm"):
        inputs, weight, bias, mean, variance, eps = args[:6]
        return functional.batch_norm(inputs, mean, variance, weight, bias, eps=eps)
    if name == "linear":
        weight, bias = torch.ops.quantized.linear_unpack(args[1])
        return functional.linear(args[0], weight.dequantize(), bias)
    return _convolved(name, *args[:2]) if name.startswith("conv") else None


def _convolved(name: str, inputs: Tensor, packed: Any) -> Tensor | None:
    if not hasattr(functional, name):
        return None
    weight, bias = getattr(torch.ops.quantized, f"{name}_unpack")(packed)
    names = ["stride", "padding", "dilation"] + ["output_padding"] * ("transpose" in name)

    def setting(option: str) -> Any:  # one dimension is packed as two, the first of size 1
        return getattr(torch.ops.quantized, f"conv{max(2, inputs.ndim - 2)}d_{option}")(packed)

    options = {option: setting(option)[2 - inputs.ndim :] for option in names}
    convolve = getattr(functional, name)
    return convolve(inputs, weight.dequantize(), bias, groups=setting("groups"), **options)
