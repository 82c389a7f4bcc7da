"""`alma prove`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument

from alma.deployed.onnx import read_onnx
from alma.errors import AlmaError
from alma.proofs.prover import require_a_graph
from alma.proofs.vnnlib.parsing import read_property
from alma.proofs.vnnlib.solving import SPLITS, solve


def prove(
    model: Annotated[Path, Argument(help="An ONNX file.")],
    vnnlib: Annotated[Path, Argument(metavar="PROPERTY", help="A VNN-LIB file.")],
    splits: Annotated[int, "The most splits for each of the property's cases."] = SPLITS,
) -> None:
    """Print sat and a counterexample, or unsat, or unknown. For a detector, see audit --prove.

    Example: alma prove model.onnx property.vnnlib
    """
    if splits < 0:
        raise AlmaError(f"--splits is {splits}. Give a whole number, 0 or more.")
    asked, loaded = read_property(vnnlib), read_onnx(model)
    require_a_graph(loaded)
    shape = loaded.about.input_shape or (asked.inputs,)
    if math.prod(shape) != asked.inputs:
        raise AlmaError(
            f"The property has {asked.inputs:,} inputs, and the model {math.prod(shape):,}. Give "
            "a property of this model."
        )
    answer = solve(loaded, tuple(shape), asked, splits)
    print(answer.verdict)
    if answer.inputs is not None and answer.outputs is not None:
        sides = ("X", answer.inputs), ("Y", answer.outputs)
        pairs = (f"({kind}_{n} {v!r})" for kind, each in sides for n, v in enumerate(each.tolist()))
        print("(" + "\n ".join(pairs) + ")")
