"""Find an input that satisfies a property, or prove that there is none."""

from typing import NamedTuple

import torch
from torch import Tensor

from alma.errors import AlmaError
from alma.model import Autoencoder
from alma.model.returns import first_tensor
from alma.proofs.agreement import require_agreement
from alma.proofs.bounds import Value
from alma.proofs.boxes import Boxes
from alma.proofs.network import ROUNDING, UNDERFLOW, Network
from alma.proofs.reader import read
from alma.proofs.refusals import refusing
from alma.proofs.splitting import BoundQuestion, Splitting
from alma.proofs.threat_boxes import flat
from alma.proofs.totals import Largest
from alma.proofs.vnnlib.parsing import Case, Property
from alma.rows import generator_for

SPLITS = 2000
_STARTS, _STEPS = 32, 40


class Answer(NamedTuple):
    verdict: str
    """sat, unsat or unknown."""
    inputs: Tensor | None = None
    outputs: Tensor | None = None


@torch.no_grad()
def solve(model: Autoencoder, shape: tuple[int, ...], asked: Property, splits: int) -> Answer:
    """`shape` is that of one input. A counterexample holds both in float64 and as it is served."""
    with refusing("the model's graph cannot be read"):
        network, is_root = read(model, torch.zeros(1, *shape), _output)
    if (network.inputs, network.width) != (asked.inputs, asked.outputs) or is_root:
        raise AlmaError(
            f"The property has {asked.inputs:,} inputs and {asked.outputs:,} outputs, and the "
            f"model {network.inputs:,} and {network.width:,}{', under a root' * is_root}. Give a "
            "property of this model."
        )

    def served(points: Tensor) -> Tensor:
        run = getattr(model.module, "served", model.module)
        output = first_tensor(run(points.float().reshape(-1, *shape)))
        assert output is not None
        return flat(output)

    verdict = "unsat"
    for case in asked.cases:
        low, high = torch.tensor([case.low, case.high], dtype=torch.float64)
        if (low > high).any():
            continue
        matrix, bias = _conditions(case, asked.outputs)
        value = Value(network.ending_in(matrix, bias).with_curve(Largest.curve), Largest(), 1)
        floor, point = _lowest(value, low, high, splits)
        point = _as_float32(point, low, high)
        outputs = served(point)
        require_agreement(network, point.float().double(), outputs)
        if all((each @ matrix + bias <= 0).all() for each in (network(point), outputs)):
            return Answer("sat", point[0], network(point)[0])
        verdict = verdict if floor > 0 else "unknown"
    return Answer(verdict)


def _output(model: Autoencoder, inputs: Tensor) -> Tensor:
    output = first_tensor(model.module(inputs))
    assert output is not None
    return output


def _conditions(case: Case, outputs: int) -> tuple[Tensor, Tensor]:
    terms = case.conditions or [{"": -1.0}]
    rows = torch.zeros(outputs + 1, len(terms), dtype=torch.float64)
    for column, term in enumerate(terms):
        for name, factor in term.items():
            rows[int(name[2:]) if name else -1, column] = factor
    return rows[:-1], rows[-1]


def _lowest(value: Value, low: Tensor, high: Tensor, splits: int) -> tuple[float, Tensor]:
    """Return a floor on the condition that fails most, and the point where that is least."""
    middle, half = ((low + high) / 2)[None], ((high - low) / 2)[None]
    nothing = middle.new_zeros(1, value.network.width)
    margin = 4 * ROUNDING * (middle.abs() + half)
    question = BoundQuestion(value, UNDERFLOW, middle, margin, nothing, nothing)
    splitting = Splitting(question, _attacked(value.network, middle, half), tighten=False)
    splitting.run(Boxes.whole(-half, half, 0 * half), splits)
    return float(splitting.floor), middle + splitting.change


def _attacked(network: Network, middle: Tensor, half: Tensor) -> Tensor:
    draws = torch.rand(_STARTS, network.inputs, generator=generator_for("vnnlib"))
    change = (2 * draws - 1) * half
    for size in torch.linspace(0.5, 0.01, _STEPS).tolist():
        with torch.enable_grad():
            worst = network(middle + change.requires_grad_()).amax(1)
            (slope,) = torch.autograd.grad(worst.sum(), change)
        change = (change.detach() - size * half * slope.sign()).clamp(-half, half)
    return change[network(middle + change).amax(1).argmin()][None]


def _as_float32(point: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Round inwards, where the box holds a float32 at all."""
    single = point.float()
    single = single.where(single >= low, single.nextafter(torch.tensor(torch.inf)))
    single = single.where(single <= high, single.nextafter(torch.tensor(-torch.inf)))
    return single.double().clamp(low, high)
