"""The figures of some attacked inputs. x is an input, x′ its attacked form, and Y the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """Each tensor has one value for each input. None is a figure that this run does not have."""

    index: Tensor
    """The input's place in the data."""
    score: Tensor
    """In the goal's unit, like the next two."""
    clean_score: Tensor
    noise_score: Tensor
    """Under random noise of the same size."""
    damage: Tensor
    """‖Y(x′) − Y(x)‖₂"""
    noise_damage: Tensor
    amplification: Tensor
    """The damage, over ‖x′ − x‖₂."""
    input_error: Tensor
    """‖Y(x′) − x′‖₂"""
    error_to_original: Tensor
    """‖Y(x′) − x‖₂"""
    clean_error: Tensor
    """‖Y(x) − x‖₂"""
    radius: Tensor | None = None
    """With `smallest`: the least eps that was seen to succeed, or infinity."""
    win_rate: Tensor | None = None
    """For a model that samples: the share of its draws that end past the threshold."""
    delay: Tensor | None = None
    """For an incident: by how many rows its first alarm comes later. Infinity if it never does."""
    noise_delay: Tensor | None = None
    alarm_row: Tensor | None = None
    """The table's row at which that alarm is raised, counted from 0, or −1."""
    clean_alarm_row: Tensor | None = None
    ssim: Tensor | None = None
    """Between Y(x′) and Y(x). `ssim_to_original` compares Y(x′) with x, and `clean_ssim` Y(x)."""
    ssim_to_original: Tensor | None = None
    clean_ssim: Tensor | None = None
    ms_ssim: Tensor | None = None
    """Like `ssim_to_original`, and `clean_ms_ssim` like `clean_ssim`."""
    clean_ms_ssim: Tensor | None = None
    answer: Tensor | None = None
    """The number of the class that a second model gives Y(x′), and in `clean_answer` Y(x)."""
    clean_answer: Tensor | None = None
    png_damage: Tensor | None = None
    """The damage of the files that were written."""
    proved: Tensor | None = None
    bound: Tensor | None = None

    @classmethod
    def from_named(cls, tensors: Mapping[str, Tensor]) -> "Scores":
        """Take the figures from among a file's tensors."""
        return cls(**{f.name: tensors[f.name] for f in fields(cls) if f.name in tensors})

    @classmethod
    def joined(cls, batches: Iterable["Scores"]) -> "Scores":
        """Concatenate the figures that every batch has."""
        parts = [batch.named() for batch in batches]
        shared = [name for name in parts[0] if all(name in part for part in parts)]
        return cls(**{name: torch.cat([part[name] for part in parts]) for name in shared})

    def __len__(self) -> int:
        return len(self.index)

    def named(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scores":
        return Scores(**{name: change(value) for name, value in self.named().items()})

    def under_noise(self) -> "Scores":
        """Return these with random noise in the place of the attack."""
        return replace(self, score=self.noise_score, delay=self.noise_delay)

    def rows(self, chosen: Tensor | slice) -> "Scores":
        return self.map(lambda values: values[chosen])

    def of_inputs(self, indices: Sequence[int]) -> "Scores":
        return self.rows(torch.isin(self.index, torch.tensor(indices, dtype=torch.long)))

    def cpu(self) -> "Scores":
        return self.map(Tensor.cpu)
