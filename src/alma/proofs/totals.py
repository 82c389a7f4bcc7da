"""How a network's outputs add up to one value, and how that value is bounded by a line."""

import torch
from torch import Tensor

from alma.proofs.activations import leaky
from alma.proofs.relaxations import Activation, Square
from alma.proofs.zonotopes import Enclosure, Span, farthest, nearest


class Total:
    """The sum of a curve of each output. A search lowers `sign` times that."""

    curve: Activation
    rate = 1.0
    """A factor on the steps that tune its slopes, in units of the curve's `bend`."""

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.curve(outputs).sum(1)

    def first_look(
        self, found: Enclosure, sign: int, steps: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return slopes to tune, a floor that needs none, and perhaps the ε of a low point."""
        raise NotImplementedError

    def line(self, slopes: Tensor, span: Span, sign: int) -> tuple[Tensor, Tensor]:
        """Return the weights and the offset of a line below sign × the total. Any slopes do."""
        below, above = self.curve.band(slopes, span.low, span.high)
        return sign * slopes, sign * (below if sign > 0 else above).sum(1)

    def scale(self, span: Span) -> Tensor:
        return self.rate * span.bend

    def looseness(self, sign: int) -> float:
        """Return how much its own curve counts when an input is picked to split."""
        return 1.0

    def doubt(self, found: Enclosure) -> Tensor | float:
        """Return how far the real total may lie from this one, beyond the spans' errors."""
        return 0.0


class Squares(Total):
    curve = Square()
    rate = 0.1  # since its slopes start near their best values

    def first_look(
        self, found: Enclosure, sign: int, steps: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        if sign > 0:
            residual, guess = nearest(found, steps)
            return 2 * residual, torch.zeros_like(residual[:, 0]), guess
        length, guess = farthest(found, 20)
        return found.spans[-1].slope, -(length + found.spans[-1].error.norm(dim=1)).square(), guess

    def looseness(self, sign: int) -> float:
        # A tangent to the square loses nothing, so it counts only where no other curve is loose.
        return 1e-6 if sign > 0 else 1.0


class Absolutes(Total):
    curve = leaky(torch.tensor([-1.0], dtype=torch.float64))

    def first_look(
        self, found: Enclosure, sign: int, steps: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        last = found.spans[-1]
        if sign > 0:
            return last.slope, torch.zeros_like(last.slope[:, 0]), None
        length, guess = farthest(found, 20)
        return last.slope, -(length * last.slope.shape[1] ** 0.5 + last.error.sum(1)), guess


class Largest(Total):
    """It is at least any weighted mean of the outputs. Of one output, it is that."""

    curve = leaky(torch.tensor([1.0], dtype=torch.float64))

    def __call__(self, outputs: Tensor) -> Tensor:
        return outputs.amax(1)

    def first_look(
        self, found: Enclosure, sign: int, steps: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The slopes are the logarithms of the weights."""
        last = found.spans[-1]
        if sign < 0:
            return last.high, -last.high.amax(1), None
        width = (last.high - last.low).mean(1, keepdim=True).clamp(min=1e-100)
        lead = last.low - last.low.amax(1, keepdim=True)
        return (8 * lead / width).clamp(min=-8), last.low.amax(1), None

    def line(self, slopes: Tensor, span: Span, sign: int) -> tuple[Tensor, Tensor]:
        if sign > 0:
            return slopes.softmax(1), torch.zeros_like(slopes[:, 0])
        first = span.high.argmax(1, keepdim=True)
        lead = (span.high - span.low.gather(1, first)).scatter(1, first, 0).amax(1)
        return 0 * slopes - torch.zeros_like(slopes).scatter(1, first, 1), -lead

    def scale(self, span: Span) -> Tensor:
        return torch.full_like(span.bend, 2)
