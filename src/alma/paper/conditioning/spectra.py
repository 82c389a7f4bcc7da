"""The largest and smallest singular value of a matrix, or of a function's Jacobian."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from alma.paper.conditioning.measured import Spectrum
from alma.rows import generator_for

Product = Callable[[Tensor], Tensor]

_DENSE_ENTRIES = 2**25
_AT_ONCE = 32
_TOLERANCE = 1e-4
UNKNOWN = Spectrum(math.nan, math.nan, exact=False)


def matrix_spectrum(matrix: Tensor) -> Spectrum:
    if not matrix.isfinite().all():
        return UNKNOWN
    if not matrix.numel():
        return Spectrum(0.0, 0.0)
    tall = matrix.detach().cpu().double()
    values = torch.linalg.svdvals(tall if len(tall) >= tall.shape[1] else tall.T)
    largest, smallest = float(values[0]), float(values[-1])
    # Below the rounding of the decomposition itself, a singular value is zero.
    return Spectrum(largest, smallest if smallest > largest * 1e-15 * len(values) else 0.0)


def jacobian_spectrum(
    function: Callable[[Tensor], Tensor], point: Tensor, products: int, used_only: bool = False
) -> Spectrum:
    """Measure the Jacobian of `function` at `point`: dense if `products` suffice, else Lanczos.

    With `used_only`, entries of `point` that `function` ignores are left out of a dense Jacobian.
    Where autograd finds no slope at all, the result is `UNKNOWN`: rounding, a look-up or code
    outside PyTorch hides the slope of a function that does respond.
    """
    found = _by_autograd(function, point, products, used_only)
    return found if found.sigma_max else UNKNOWN


def _by_autograd(
    function: Callable[[Tensor], Tensor], point: Tensor, products: int, used_only: bool
) -> Spectrum:
    point = point.detach().clone().requires_grad_()
    value = function(point.clone())
    if not value.requires_grad:
        return Spectrum(0.0, 0.0)
    # Jᵀu is linear in u, so differentiating it again gives Jv with no forward-mode support.
    probe = torch.zeros_like(value, requires_grad=True)
    pulled = _gradient(value, probe, point, create_graph=True)

    def transposed(vector: Tensor) -> Tensor:
        return _gradient(value, vector.to(value).reshape(value.shape), point).flatten()

    def forward(vector: Tensor) -> Tensor:
        return _gradient(pulled, vector.to(point).reshape(point.shape), probe).flatten()

    wide = value.numel() < point.numel()
    if not _are_adjoint(forward, transposed, value):
        # A hand-written backward may have no derivative of its own. Jᵀ alone gives every row.
        if value.numel() > products or value.numel() * point.numel() > _DENSE_ENTRIES:
            return UNKNOWN
        columns = torch.stack([transposed(unit) for unit in torch.eye(value.numel())]).T
        return matrix_spectrum(columns[columns.any(1)] if used_only and not wide else columns)
    first, second = (transposed, forward) if wide else (forward, transposed)
    side = min(value.numel(), point.numel())
    if side > products or (side > 2 and value.numel() * point.numel() > _DENSE_ENTRIES):
        return _lanczos(lambda vector: second(first(vector)), side, min(products // 8, 128))
    rows = _all_at_once(value, point) if wide else _all_at_once(pulled, probe)
    rows = torch.stack([first(unit) for unit in torch.eye(side)]) if rows is None else rows
    return matrix_spectrum(rows[rows.any(1)] if used_only and not wide else rows)


def _all_at_once(output: Tensor, source: Tensor) -> Tensor | None:
    """Return the gradient of each entry of `output`, if PyTorch can take them as one batch."""

    def gradient(unit: Tensor) -> Tensor:
        return torch.autograd.grad(output, source, unit, retain_graph=True)[0].flatten()

    units = torch.eye(output.numel()).to(output).reshape(-1, *output.shape)
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):  # out of memory too
        return torch.vmap(gradient, chunk_size=_AT_ONCE)(units)
    return None


def _are_adjoint(forward: Product, transposed: Product, value: Tensor) -> bool:
    """Check that u·J(Jᵀu) = ‖Jᵀu‖², to within the rounding of the type."""
    vector = torch.randn(value.numel(), generator=generator_for("adjoint")).to(value)
    pulled = transposed(vector)
    both = float(_wide(vector) @ _wide(forward(pulled))), float(_wide(pulled).square().sum())
    return math.isclose(*both, rel_tol=max(1e-2, 16 * torch.finfo(value.dtype).eps))


def _wide(vector: Tensor) -> Tensor:
    return vector.cpu().double()


def _gradient(output: Tensor, along: Tensor, source: Tensor, create_graph: bool = False) -> Tensor:
    total = (output * along).sum()
    if not output.requires_grad:
        return torch.zeros_like(source)
    return torch.autograd.grad(
        total, source, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def _lanczos(gram: Product, side: int, iterations: int) -> Spectrum:
    """Find the extreme eigenvalues of JᵀJ or JJᵀ, with one round of ARPACK."""
    from scipy.sparse.linalg import LinearOperator, eigsh  # slow to import, and seldom needed

    def product(vector: Any) -> Any:
        return gram(torch.tensor(vector)).cpu().double().numpy()

    start = torch.randn(side, generator=generator_for("lanczos"), dtype=torch.float64).numpy()
    if not 0 < (size := abs(product(start)).max()) < math.inf:
        return Spectrum(0.0, 0.0) if size == 0 else UNKNOWN
    # ARPACK returns nothing unless it converges, so any residual passes there and is judged here.
    rounds = {"ncv": max(3, min(iterations, 8 * _DENSE_ENTRIES // side)), "tol": 1e30}
    operator = LinearOperator((side, side), product, dtype=float)
    values, vectors = eigsh(operator, 2, which="BE", v0=start, **rounds)
    singular = values[0] <= 1e-14 * values[1]
    pairs = list(zip(values, vectors.T, strict=True))[int(singular) :]
    exact = all(math.dist(product(v), value * v) <= _TOLERANCE * value for value, v in pairs)
    return Spectrum(math.sqrt(values[1]), 0.0 if singular else math.sqrt(values[0]), exact)
