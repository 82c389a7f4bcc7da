"""A fitted scaler in front of a model, as the shift and the unit of each column."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from alma.errors import AlmaError

_TRIALS = np.array([[0.0], [1.0], [-3.5], [40.0]])
"""Scaled values at which a scaler must be a straight line. The last lies far outside its data."""


@dataclass(frozen=True)
class Scaler:
    """The model reads (value − mean) / std."""

    mean: np.ndarray
    std: np.ndarray
    names: tuple[str, ...] = ()
    """The columns that it was fitted on, if it knows them."""

    def then(self, later: "Scaler") -> "Scaler":
        return Scaler(self.mean + later.mean * self.std, self.std * later.std, self.names)


def read_scaler(scaler: Any) -> Scaler:
    """Read one of scikit-learn's, by what it does, so that any class that is linear will do."""
    if isinstance(scaler, Scaler):
        return scaler
    kind, count = type(scaler).__name__, getattr(scaler, "n_features_in_", None)
    if count is None or not hasattr(scaler, "inverse_transform"):
        raise AlmaError(f"The {kind} is not a fitted scaler of scikit-learn. Call its fit first.")
    names = tuple(map(str, getattr(scaler, "feature_names_in_", ())))
    try:
        scaled = np.concatenate([_TRIALS.repeat(count, 1), np.arange(count, dtype=float)[None]])
        values = np.asarray(scaler.inverse_transform(scaled), float)
        mean, std = values[0], values[1] - values[0]
        back = np.asarray(scaler.transform(_as_fitted(values, names)), float)
        is_linear = np.allclose((values - mean) / std, scaled, atol=1e-4) and (std > 0).all()
        is_linear = is_linear and np.allclose(back, scaled, atol=1e-4)
    except ValueError:  # it changes the number of columns
        is_linear = False
    if not is_linear:
        raise AlmaError(
            f"The {kind} does more than shift and stretch each column. Put that step in the "
            "model's forward, or give the whole pipeline as a function: alma.Autoencoder(function)."
        )
    return Scaler(mean, std, names)


def _as_fitted(values: np.ndarray, names: tuple[str, ...]) -> Any:
    if not names:
        return values
    import pandas  # which a scaler with names was fitted on, and warns without

    return pandas.DataFrame(values, columns=list(names))
