"""The singular values of each layer, from its weights or from its Jacobian."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from alma.errors import choose, tolerating
from alma.model.layout import Tap
from alma.model.nested import map_tensors
from alma.model.returns import first_tensor
from alma.model.tracer import Tracer, tapping
from alma.paper.conditioning.measured import Spectrum
from alma.paper.conditioning.spectra import UNKNOWN, jacobian_spectrum, matrix_spectrum
from alma.progress import Progress, silent

ESTIMATORS = ("weight", "jacobian")

_LAYER_PRODUCTS = 1024


def layer_spectra(
    tracer: Tracer, taps: Sequence[Tap], image: Tensor, estimator: str, progress: Progress = silent
) -> list[Spectrum]:
    choose("estimator", estimator, ESTIMATORS)
    arguments: dict[Tap, Any] = {}

    def record(tap: Tap, given: Any) -> None:
        arguments[tap] = map_tensors(Tensor.clone, given)

    if estimator == "jacobian":
        with tapping(taps, record, before=True), torch.no_grad():
            tracer.trace(image, tracer.searched, [0])
    spectra = []
    for tap in taps:
        if estimator == "weight":
            spectra.append(_weight_spectrum(tap.module))
        else:
            with tracer.noise([0]):
                spectra.append(_layer_jacobian(tap.module, *arguments[tap]))
        progress(len(spectra) / len(taps))
    return spectra


def _weight_spectrum(module: nn.Module) -> Spectrum:
    """Flatten the weight to (first dimension) × rest. A block takes its worst matrix."""
    weight = getattr(module, "weight", None)
    if isinstance(weight, Tensor) and weight.is_floating_point() and weight.ndim:
        weights = [weight]
    else:
        weights = [parameter for parameter in module.parameters() if parameter.ndim > 1]
    spectra = [matrix_spectrum(weight.reshape(len(weight), -1)) for weight in weights]
    return max(spectra, key=lambda spectrum: spectrum.kappa, default=Spectrum(1.0, 1.0))


def _layer_jacobian(module: nn.Module, args: Any, kwargs: Any) -> Spectrum:
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))

    def measure(convert: Callable[[Tensor], Tensor]) -> Spectrum | None:
        state, given, options = map_tensors(convert, (tensors, args, kwargs))
        point = first_tensor((given, options))
        if point is None:  # a look-up by index has no derivative
            return UNKNOWN

        def function(value: Tensor) -> Tensor:
            swapped = map_tensors(lambda t: value if t is point else t, (given, options))
            output = first_tensor(torch.func.functional_call(module, state, *swapped))
            assert output is not None  # or the module would not be a layer
            return output

        return attempted_spectrum(function, point, _LAYER_PRODUCTS)

    in_float64 = measure(lambda t: t.double() if t.is_floating_point() else t)
    return in_float64 or measure(lambda t: t) or UNKNOWN


def attempted_spectrum(
    function: Callable[[Tensor], Tensor], point: Tensor, products: int, used_only: bool = False
) -> Spectrum | None:
    # Fused attention has no second derivative. Nor do some other operations, or float64 support.
    with tolerating(RuntimeError, TypeError), sdpa_kernel(SDPBackend.MATH):
        return jacobian_spectrum(function, point, products, used_only)
    return None
