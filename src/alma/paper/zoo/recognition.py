"""Recognising a model by the contents of its file or folder."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from alma.auditing.store.files import read_json
from alma.errors import AlmaError
from alma.model.restore import seeded
from alma.model.weights.checkpoints import MALFORMED, fill, find_weights, read_checkpoint
from alma.paper.zoo import vae
from alma.paper.zoo.base import ZooModel
from alma.paper.zoo.diffae import diffae_files as diffae
from alma.paper.zoo.nvae import nvae_files as nvae
from alma.paper.zoo.trained_folder import CONFIG_FILE, STATE_FILE, read_folder

_OWN_MODEL = "For a model of your own, give file.py:factory --weights FILE."


def is_trained_folder(path: Path) -> bool:
    """Tell whether `alma train` finished this folder, in this release or any other."""
    try:
        description = read_json(path / CONFIG_FILE, newest_format=sys.maxsize)
    except AlmaError:
        return False
    return {"family", "config"} <= description.keys()


class UnknownWeights(AlmaError):
    """A file of weights that are not of any family here."""

    def __init__(self, message: str, weights: Mapping[str, Any]) -> None:
        super().__init__(message)
        self.weights = weights


def read_model(path: Path, **options: object) -> ZooModel:
    """Return the model in a trained folder or a published checkpoint, in evaluation mode."""
    # Constructors draw initial weights, which must not move the caller's generator.
    with seeded(0):
        model = _read_trained(path) if path.is_dir() else _read_published(path)
    model.configure(**options)
    return model.eval()


def _read_trained(folder: Path) -> ZooModel:
    if (folder / CONFIG_FILE).exists():
        return read_folder(folder)
    if (folder / STATE_FILE).exists():
        raise AlmaError(f"Training in {folder} is unfinished. Run the same `alma train` again.")
    raise AlmaError(f"{folder} has no {CONFIG_FILE}, so `alma train` did not make it. {_OWN_MODEL}")


def _read_published(path: Path) -> ZooModel:
    checkpoint = read_checkpoint(path)
    try:
        weights = find_weights(checkpoint, path)
    except AlmaError:
        weights = {}
    try:
        return _read_by_family(checkpoint, weights, path)
    except AlmaError:
        raise
    except MALFORMED as error:
        raise AlmaError(
            f"{path} has missing or senseless settings ({error!r}). "
            "Give the checkpoint as its training program wrote it."
        ) from error


def _read_by_family(
    checkpoint: Mapping[str, Any], weights: Mapping[str, Any], path: Path
) -> ZooModel:
    if nvae.recognises(weights):
        return nvae.read(checkpoint, weights, path)
    if diffae.recognises(weights):
        return diffae.read(checkpoint, weights, path)
    if _is_authors_vae(weights):
        return _read_authors_vae(weights, path)
    raise UnknownWeights(
        f"{path} is not a checkpoint of NVAE, DiffAE, the paper's β-VAE or TC-VAE, or Stable "
        f"Diffusion's VAE. {_OWN_MODEL}",
        weights,
    )


def _is_authors_vae(weights: Mapping[str, Any]) -> bool:
    telling = ("encoder.12.weight", "fc1.weight", "fc2.weight", "fc3.weight", "decoder.13.weight")
    return all(isinstance(weights.get(name), Tensor) for name in telling)


def _read_authors_vae(weights: Mapping[str, Tensor], path: Path) -> ZooModel:
    # The β-VAE and the TC-VAE differ only in their loss, which leaves no mark in the file.
    config = replace(vae.paper_config(vae.PAPER_SHAPE), latent=len(weights["fc1.weight"]))
    model = vae.BetaVAE(config)
    fill(model, weights, path)
    return model
