"""Give a model the sizes that it needs, and cut its output back."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn.functional import pad

_USUAL_MULTIPLES = (1, 2, 4, 8, 16, 32, 64, 128)
_MULTIPLES = (*_USUAL_MULTIPLES, *(n for n in range(33) if n.bit_count() > 1), 48, 56, 96, 256)
_SMALLEST_TRIAL = 32


def padded(inputs: Tensor, multiple: int, black: bool = False) -> Tensor:
    """Centre pictures on their own edges, or on `black`. Sound gets silence at its end."""
    extra = [-side % multiple for side in inputs.shape[2:][-2:]]
    if not any(extra):
        return inputs
    if len(extra) == 1:
        return pad(inputs, (0, extra[0]))
    margins = [part for total in reversed(extra) for part in (total // 2, total - total // 2)]
    margins += [0, 0] * (inputs.ndim - 4)
    return pad(inputs, margins, mode="constant" if black else "replicate")


def cropped(outputs: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `padded`, for inputs of `shape`."""
    for axis in range(2, len(shape)):
        if extra := outputs.shape[axis] - shape[axis]:
            outputs = outputs.narrow(axis, extra // 2 if len(shape) > 3 else 0, shape[axis])
    return outputs


def least_multiple(keeps_size: Callable[[int, int], bool]) -> int | None:
    """Find what a model's sides must be multiples of, by trying heights and widths."""
    for multiple in _MULTIPLES:
        odd = _SMALLEST_TRIAL // multiple | 1
        trials = ((odd, odd + 2), (odd + 1, odd))
        if all(keeps_size(rows * multiple, columns * multiple) for rows, columns in trials):
            return multiple
    return None
