"""The largest and smallest singular value of a matrix, or of a function's Jacobian."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from alma.results import Spectrum
from alma.rows import generator_for

Product = Callable[[Tensor], Tensor]

_DENSE_ENTRIES = 2**25
_TOLERANCE = 1e-4


def matrix_spectrum(matrix: Tensor) -> Spectrum:
    if not matrix.isfinite().all():
        return Spectrum(math.nan, math.nan, exact=False)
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
    """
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
    first, second = (transposed, forward) if wide else (forward, transposed)
    side = min(value.numel(), point.numel())
    if side > products or value.numel() * point.numel() > _DENSE_ENTRIES:
        return _lanczos(lambda vector: second(first(vector)), side, min(products // 8, 128))
    rows = torch.stack([first(unit) for unit in torch.eye(side)])
    return matrix_spectrum(rows[rows.any(1)] if used_only and not wide else rows)


def _gradient(output: Tensor, along: Tensor, source: Tensor, create_graph: bool = False) -> Tensor:
    total = (output * along).sum()
    if not output.requires_grad:
        return torch.zeros_like(source)
    return torch.autograd.grad(
        total, source, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def _lanczos(gram: Product, side: int, iterations: int) -> Spectrum:
    """Find the extreme eigenvalues of JᵀJ or JJᵀ, with full reorthogonalisation."""
    iterations = max(2, min(iterations, side, 8 * _DENSE_ENTRIES // side))
    basis = torch.zeros(iterations + 1, side, dtype=torch.float64)
    start = torch.randn(side, generator=generator_for("lanczos"), dtype=torch.float64)
    basis[0] = start / start.norm()
    projected = torch.zeros(iterations, iterations, dtype=torch.float64)
    for size in range(1, iterations + 1):
        image, known = gram(basis[size - 1]).cpu().double(), basis[:size]
        if not image.isfinite().all():
            return Spectrum(math.nan, math.nan, exact=False)
        projected[size - 1, :size] = known @ image
        for _ in range(2):
            image = image - (known @ image) @ known
        values, vectors = torch.linalg.eigh(projected[:size, :size])
        residuals = image.norm() * vectors[-1, [0, -1]].abs()
        largest, smallest = float(values[-1]), float(values[0])
        singular = smallest <= 1e-14 * largest
        exact = bool(
            residuals[1] <= _TOLERANCE * largest
            and (singular or residuals[0] <= _TOLERANCE * smallest)
        )
        if exact or not image.any():
            break
        basis[size] = image / image.norm()
    return Spectrum(math.sqrt(max(largest, 0)), 0.0 if singular else math.sqrt(smallest), exact)
