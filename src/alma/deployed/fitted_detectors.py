"""Fitted detectors as objects: PyOD's autoencoders, and scikit-learn's pipelines."""

import copy
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.model import Autoencoder
from alma.model.returns import first_tensor
from alma.model.scalers import Scaler, read_scaler
from alma.model.served import Served

_ADDED_TO_EVERY_STD = 1e-8
"""By PyOD's `TorchDataset`. It is the unit of a column that was constant."""


def is_of(library: str, value: Any, *names: str) -> bool:
    classes = (base for base in type(value).__mro__ if base.__module__.startswith(f"{library}."))
    return any(base.__name__ in names for base in classes)


def steps_of(model: Any) -> list[Any]:
    """Return the steps of a pipeline, or of a pair of a scaler and a model. Else only the model."""
    if is_of("sklearn", model, "Pipeline"):
        return [step for _, step in model.steps if step not in (None, "passthrough")]
    if isinstance(model, tuple | list) and model and is_of("sklearn", model[0], "TransformerMixin"):
        return list(model)
    return [model]


def behind_scalers(model: Autoencoder, scalers: list[Any]) -> Autoencoder:
    own = [model.about.scaler] if model.about.scaler else []
    scaler = reduce(Scaler.then, [*map(read_scaler, scalers), *own])
    return model.changed(value_range=None).described(scaler=scaler)


def from_pyod(detector: Any) -> Autoencoder:
    kind = type(detector).__name__
    if not hasattr(detector, "threshold_"):
        raise AlmaError(f"This {kind} is not fitted. Call its fit first.")
    if not is_of("pyod", detector, "AutoEncoder", "VAE"):
        raise AlmaError(
            f"PyOD's {kind} is not its AutoEncoder or its VAE. It can be searched by queries, as "
            "alma.Autoencoder(detector.decision_function, value_range=None), with "
            "goal=alma.goals.Hide(detector.threshold_)."
        )
    if not isinstance(detector.contamination, float | int):
        raise AlmaError(
            f"This {kind} sets its threshold anew for each batch, so no row has a verdict of its "
            "own. Fit it with a number as its contamination."
        )
    module = _PyOD(detector)
    model = Autoencoder(module, value_range=None, output="reconstruction", scaler=module.scaler)
    note = f"It is PyOD's {kind}. Every score and verdict is from its own predict."
    return model.described(note, threshold=float(detector.threshold_))


class _PyOD(Served):
    """Reads scaled rows, and returns their reconstructions and the detector's scores."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.network: nn.Module = getattr(detector.model, "_orig_mod", detector.model)
        self._detector, count = detector, detector.feature_size
        self.scaler = Scaler(np.zeros(count), np.ones(count))
        if detector.preprocessing:
            std = np.asarray(detector.X_std + _ADDED_TO_EVERY_STD, float)
            self.scaler = Scaler(np.asarray(detector.X_mean, float), std)

    def forward(self, rows: Tensor) -> dict[str, Tensor]:
        output = first_tensor(self.network(rows))
        assert output is not None
        return {"reconstruction": output, "score": (output - rows).norm(dim=1)}

    @torch.no_grad()
    def served(self, rows: Tensor) -> dict[str, Tensor]:
        """Ask `predict`, once. A VAE draws anew in each pass, so all three come from that one."""
        outputs: list[Any] = []
        scores: list[np.ndarray] = []
        asked = copy.copy(self._detector)
        asked.batch_size, asked.device, asked.model = len(rows), rows.device, self.network

        def scoring(values: np.ndarray) -> np.ndarray:
            scores.append(type(asked).decision_function(asked, values))
            return scores[0]

        asked.decision_function = scoring
        with self.network.register_forward_hook(lambda *call: outputs.append(call[-1])):
            alarms = asked.predict(rows.double().cpu().numpy() * self.scaler.std + self.scaler.mean)
        # In float32, a score that lies on the threshold could otherwise change sides.
        limit = np.float32(asked.threshold_)
        above = np.maximum(scores[0], np.nextafter(limit, np.float32(np.inf)))
        score = np.where(alarms, above, np.minimum(scores[0], limit))
        output = first_tensor(outputs)
        assert output is not None
        return {"reconstruction": output, "score": torch.from_numpy(score).to(rows)}
