"""What an audit is asked to do, and what identifies it."""

import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from alma.data import Samples
from alma.errors import AlmaError
from alma.model import Autoencoder, Tracer
from alma.model.fingerprints import behaviour_of, digest_of
from alma.results import Origin
from alma.search import Settings
from alma.search.workers import Workers
from alma.store import run_store as runs
from alma.threats.threat import Threat


@dataclass(frozen=True)
class Labels:
    """How the user named things."""

    model: str = ""
    data: str = "data given in Python"
    command: str = ""


@dataclass(frozen=True)
class Job:
    model: Autoencoder
    samples: Samples
    budgets: tuple[float, ...]
    settings: Settings
    batch_size: int | None = None
    export_png: bool = False
    labels: Labels = field(default_factory=Labels)
    workers: Workers = field(default_factory=Workers)

    def __post_init__(self) -> None:
        for eps in self.budgets:
            Threat(self.settings.norm, eps, self.samples.bounded)

    def claim(self, tracer: Tracer, folder: Path, kind: str, overwrite: bool, **more: Any) -> None:
        """Take `folder` for this job. The batch size, device and workers may differ on resuming."""

        def take() -> None:
            if (self.model._source or {}).get("source") == str(folder.resolve()):
                raise AlmaError(f"{folder} holds the model itself. Choose another --out.")
            identity = {
                "model": digest_of(self.model),
                "data": self.samples.digest(),
                "eps": self.budgets,
                "choice of PNG export": self.export_png,
                **asdict(self.settings),
                **more,
            }
            runs.claim(
                folder, kind, identity, overwrite, behaviour_of(tracer, self.samples.take([0]))
            )

        self.workers.from_leader(take)
        if not (folder / runs.RUN_FILE).exists():
            raise AlmaError(f"This worker cannot see {folder}. Put --out on a shared file system.")

    def origin(self, tracer: Tracer, function: str) -> Origin:
        changed = {k: v for k, v in asdict(self.settings).items() if v != getattr(Settings(), k)}
        options = "".join(f", {name}={value!r}" for name, value in changed.items())
        call = f"alma.{function}(model, images, eps={list(self.budgets)}{options})"
        device = tracer.device
        return Origin(
            self.labels.model
            or (self.model._source or {}).get("source")
            or type(self.model.module).__name__,
            self.labels.data,
            self.labels.command or call,
            asdict(self.settings) | {"steps": self.settings.budget},
            torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            {
                "alma": version("alma-audit"),
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
            tuple(tracer.guesses()),
            self.samples.notes,
        )
