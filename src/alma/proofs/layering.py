"""Turn a graph's steps into layers, each of which is a curve of a linear map."""

import itertools
from typing import Any

import numpy as np
import torch
from scipy import sparse

from alma.proofs.activations import leaky
from alma.proofs.affine import Affine, constant, mapped, stacked
from alma.proofs.joint_steps import Maximum, Product
from alma.proofs.network import ROUNDING, UNDERFLOW, Layer, Linear
from alma.proofs.relaxations import Activation, Square


class Layering:
    """`total` is the count of the inputs and of all the activations to come.

    `coarseness` is a factor on the margins of the curves.
    """

    def __init__(self, inputs: int, total: int, coarseness: float) -> None:
        self._unit = coarseness * ROUNDING
        self.layers: list[Layer] = []
        self._edges, self._columns = [1], 1 + total
        self.inputs = self._source(inputs, 0, 0)

    def curved(self, given: Affine, curve: Activation) -> Affine:
        self.layers.append(self.layer(given, curve))
        absolute = curve.rounding * self._unit + UNDERFLOW
        return self._source(given.value.shape[0], curve.relative * self._unit, absolute)

    def multiplied(self, step: Product, left: Affine, right: Affine) -> Affine:
        """a·b = ((a + b)² − (a − b)²) / 4."""
        first, second = left.rows(step.places[0].ravel()), right.rows(step.places[1].ravel())
        squares = self.curved(stacked([first.plus(second), first.plus(second, -1)]), Square())
        count, terms = step.places[0].shape
        sums = sparse.kron(sparse.eye_array(count), np.full((1, terms), 0.25))
        nothing, matrix = torch.zeros(count, dtype=torch.float64), sparse.hstack([sums, -sums])
        return mapped([squares], sparse.csr_array(matrix), nothing, nothing, np.full(count, terms))

    def largest(self, step: Maximum, parts: list[Affine]) -> Affine:
        """max(a, b) = b + relu(a − b), in a tree. It rounds nothing itself."""
        whole = stacked(parts)
        count = len(step.members)
        rivals = [whole.rows(members) for members in step.members.T]
        while (left := len(rivals)) > 1:
            first, second = stacked(rivals[0 : left - 1 : 2]), stacked(rivals[1::2])
            lead = step.sign * (first.value - second.value)
            relu = leaky(torch.zeros(lead.shape[0], dtype=torch.float64))
            gained = self.curved(Affine(lead, 0 * lead), relu)
            best = Affine(second.value + step.sign * gained.value, first.error + second.error)
            ends = range(0, lead.shape[0], count)
            rivals = [best.rows(slice(end, end + count)) for end in ends] + rivals[left // 2 * 2 :]
        return Affine(rivals[0].value, rivals[0].error, whole.gain)

    def layer(self, given: Affine, curve: Activation) -> Layer:
        return Layer(self._linear(given.value), self._linear(given.error), curve)

    def _source(self, width: int, relative: float, absolute: float) -> Affine:
        value = sparse.eye_array(width, self._columns, k=self._edges[-1], format="csr")
        self._edges.append(self._edges[-1] + width)
        return Affine(value, relative * value + constant(np.full(width, absolute), self._columns))

    def _linear(self, rows: Any) -> Linear:
        rows = sparse.csc_array(rows)
        blocks = enumerate(rows[:, first:last] for first, last in itertools.pairwise(self._edges))
        matrices = {n: torch.from_numpy(b.T.toarray("C")) for n, b in blocks if b.count_nonzero()}
        return Linear(matrices, torch.from_numpy(rows[:, :1].toarray()[:, 0]))
