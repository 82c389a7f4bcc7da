"""ONNX's operators, as functions of PyTorch. Each file is a family.

A function takes the operator's inputs in order, and its attributes by name in snake case. An input
whose parameter is not annotated as a Tensor arrives as plain numbers. So one parameter serves for
the `axes` that an old opset gives as an attribute, and a new one as an input. A function that names
`opset` or `outputs` is told the file's opset, or how many outputs its node has.
"""

from collections.abc import Callable
from typing import Any

from alma.deployed.onnx.operators import (
    activations,
    arithmetic,
    attention,
    control,
    convolution,
    indexing,
    noise,
    normalisation,
    pooling,
    products,
    quantised,
    recurrent,
    reductions,
    resize,
    shapes,
    sources,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **activations.OPERATORS,
    **arithmetic.OPERATORS,
    **attention.OPERATORS,
    **control.OPERATORS,
    **convolution.OPERATORS,
    **indexing.OPERATORS,
    **noise.OPERATORS,
    **normalisation.OPERATORS,
    **pooling.OPERATORS,
    **products.OPERATORS,
    **quantised.OPERATORS,
    **recurrent.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **shapes.OPERATORS,
    **sources.OPERATORS,
}
"""By name. One from outside the standard has its domain in front, as in com.microsoft.QGemm."""
