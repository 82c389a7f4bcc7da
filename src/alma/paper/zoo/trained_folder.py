"""The folder that training leaves: weights, and the JSON that describes them."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from alma.auditing.store.files import read_json, write_result
from alma.auditing.store.run_store import RunStore
from alma.errors import AlmaError
from alma.model.restore import seeded
from alma.model.weights.checkpoints import MALFORMED, fill
from alma.paper.zoo.base import ZooModel
from alma.paper.zoo.families import rebuild
from alma.tensor_files import read_tensors, write_tensors

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
STATE_FILE = "training-state.safetensors"


def write_folder(store: RunStore, model: ZooModel, history: Mapping[str, Any]) -> None:
    write_tensors(store.output(WEIGHTS_FILE), model.state_dict())
    # Written last, so that its presence means the folder is complete.
    description = {"family": model.family, "config": asdict(model.config)}
    write_result(store.output(CONFIG_FILE), {**description, **history})


def read_folder(folder: Path) -> ZooModel:
    description = read_json(folder / CONFIG_FILE)
    try:
        with seeded(0):
            model = rebuild(description["family"], description["config"])
    except MALFORMED as error:
        raise AlmaError(
            f"{folder / CONFIG_FILE} does not describe a model that this release knows ({error}). "
            "Restore the file, or upgrade alma."
        ) from error
    fill(model, read_tensors(folder / WEIGHTS_FILE), folder / WEIGHTS_FILE)
    return model.eval()
