"""The keywords of the public functions, for editors and type checkers.

Each group's dataclass has the defaults and the help. A test keeps the two in step.
"""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from torch import Tensor

Limit = float | str | Tensor | Sequence[Any] | Any
"""A number, or a tensor or an array that broadcasts against one input or against all."""
Step = str | Callable[[Tensor], Any]
Effort = Literal["quick", "standard", "thorough"]


class Shape(TypedDict, total=False):
    size: int | tuple[int, int] | Literal["own"] | None
    layout: Literal["nchw", "nhwc", "nhw", "chw", "hwc", "hw", "raw", "ntc", "nct"] | None


class Data(Shape, total=False):
    channels: int | None
    limit: int | None
    skip_unreadable: bool
    pixel_range: tuple[float, float] | str | None
    sample_rate: int | None
    columns: str | PathLike[str] | Sequence[str] | Any
    window: int | None
    stride: int | None
    group: str | None
    decimal: Literal[".", ","] | None


class Limits(TypedDict, total=False):
    norm: Literal["linf", "l2"]
    tolerance: Limit
    bounds: tuple[Limit, Limit] | str | None
    increment: Limit
    max_changed: int | None
    column_axis: int | None
    through: Step | Sequence[Step] | None
    only: Limit
    category: str | Sequence[str | None] | None
    constraints: str | Sequence[str] | None


class Kappa(TypedDict, total=False):
    estimator: Literal["weight", "jacobian"]
    kappa_cap: float | None


class Splits(TypedDict, total=False):
    splits: int | None
    tighten: bool


class ReplayKeywords(Data, Limits, total=False):
    threshold: float | None
    error: Literal["mse", "mae", "l2", "max"] | None
    normal: Any
    alarm: str | Callable[[Tensor], Tensor] | None


class _Searching(ReplayKeywords, total=False):
    effort: Effort
    steps: int | None
    seed: int


class ConditioningKeywords(Shape, Kappa, total=False):
    pass


class AttackKeywords(_Searching, Kappa, total=False):
    smallest: bool
    objective: Literal["auto", "latent", "output", "lma", "alma"]
    distance: Literal["l2", "wasserstein", "skl", "cosine"]
    universal: bool
    time: str | float | None
    queries: int | None
    transfer_from: Any
    optimizer: Literal["sign", "adam", "momentum", "lbfgs"]
    repairs: bool
    encoder_only: bool
    weighting: Literal["kappa", "uniform", "random"]
    precision: Literal["auto", "float32"]
    batch_size: int | None


class AuditKeywords(AttackKeywords, Splits, total=False):
    prove: bool


class ProveKeywords(_Searching, Splits, total=False):
    smallest: bool
    batch_size: int | None


class DefendKeywords(_Searching, total=False):
    crops: int | None
    time: str | float | None
    method: Literal["fresh", "tune", "paper", "hmc"]
    train: Literal["encoder", "decoder", "all"]
    max_psnr_drop: float
    max_rate_rise: float
    max_latent_drift: float
    max_latent_change: float
    max_changed_alarms: float
    train_batch: int | None
    learning_rate: float | None
    serving_size: int | tuple[int, int] | None
