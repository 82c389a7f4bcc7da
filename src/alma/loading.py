"""Turn whatever the user calls a model into an `Autoencoder`."""

import inspect
import os
from pathlib import Path
from typing import Any

from torch import nn

from alma import adapters
from alma.autoencoder import Autoencoder
from alma.errors import AlmaError
from alma.factories import build_from_factory, names_a_factory
from alma.zoo.base import ZooModel
from alma.zoo.checkpoints import load_weights
from alma.zoo.folders import CONFIG_FILE
from alma.zoo.loading import is_trained_folder, read_model

_HINTS = frozenset(inspect.signature(Autoencoder).parameters) - {"module", "encoder", "decoder"}


def load(
    source: str | os.PathLike[str], *, weights: str | os.PathLike[str] | None = None, **options: Any
) -> Autoencoder:
    """Load a model. Calling the result reconstructs images in [0, 1].

    Args:
        source: `file.py:factory` or `package.module:factory`; a folder from `alma train` or
            `alma defend`; a β-VAE, TC-VAE, NVAE or DiffAE checkpoint; or a Hugging Face name or
            folder.
        weights: A checkpoint to load into the model that a factory builds.
        options: Any keyword of `Autoencoder`, or an option of the model's family, such as `sample`.
    """
    text = os.fspath(source)
    hints = {name: options.pop(name) for name in _HINTS & options.keys()}
    path = Path(text).expanduser()
    if weights is not None and not names_a_factory(text):
        raise AlmaError(f"{text} brings its own weights. Use --weights only with file.py:factory.")
    if path.is_file() and path.suffix == ".py":
        raise AlmaError(f"Say which function in {text} builds the model, as in {text}:make_model.")
    if path.is_file() or (path.is_dir() and not _is_foreign_folder(path)):
        model = wrap(read_model(path, **options))
    elif options:
        raise AlmaError(f"{text} has no option {next(iter(options))!r}. Leave it out.")
    elif names_a_factory(text):
        model = _from_factory(text, weights)
    else:
        model = adapters.load_pretrained(text)
    return (model._with(**hints) if hints else model).eval()


def _is_foreign_folder(path: Path) -> bool:
    described = (path / CONFIG_FILE).exists() or (path / "model_index.json").exists()
    return described and not is_trained_folder(path) and not (path / "run.json").exists()


def _from_factory(text: str, weights: str | os.PathLike[str] | None) -> Autoencoder:
    built = build_from_factory(text)
    if isinstance(built, tuple) and len(built) == 2:
        built = Autoencoder(*built)
    if not isinstance(built, nn.Module):
        raise AlmaError(f"{text} gives a {type(built).__name__}. It must return a torch.nn.Module.")
    if weights is not None:
        module = built.module if isinstance(built, Autoencoder) else built
        load_weights(module, Path(weights).expanduser())
    return wrap(built)


def wrap(model: nn.Module) -> Autoencoder:
    if isinstance(model, Autoencoder):
        return model
    if not isinstance(model, nn.Module):
        raise AlmaError(
            f"The model is a {type(model).__name__}. Give a torch.nn.Module; "
            "alma.load makes one from a path or a name."
        )
    if isinstance(model, ZooModel):
        wrapped = Autoencoder(
            model,
            latent=model.latent_names(),
            layers=model.layer_names(),
            encoder_only=model.encoder_only,
        )
        return wrapped._described([f"It is a {model.family} model."], model.input_shape)
    return adapters.adapt(model) or Autoencoder(model)
