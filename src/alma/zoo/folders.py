"""The folder that training leaves: weights, and the JSON that describes them."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from alma.errors import AlmaError
from alma.store.files import read_json, read_tensors, write_json, write_tensors
from alma.zoo.base import ZooModel
from alma.zoo.checkpoints import MALFORMED, fill
from alma.zoo.families import rebuild
from alma.zoo.seeding import seeded

FORMAT = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
STATE_FILE = "training-state.safetensors"


def write_folder(folder: Path, model: ZooModel, history: Mapping[str, Any]) -> None:
    write_tensors(folder / WEIGHTS_FILE, model.state_dict())
    # Written last, so that its presence means the folder is complete.
    description = {"format": FORMAT, "family": model.family, "config": asdict(model.config)}
    write_json(folder / CONFIG_FILE, {**description, **history})


def read_description(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG_FILE, FORMAT)


def read_folder(folder: Path) -> ZooModel:
    description = read_description(folder)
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
