"""Turn whatever the user calls a model into an `Autoencoder`."""

import inspect
import os
from pathlib import Path
from typing import Any

from torch import nn

from alma.defence import is_defence_folder, restore
from alma.errors import AlmaError
from alma.loading import adapters
from alma.loading.factories import build_from_factory, names_a_factory
from alma.model import Autoencoder
from alma.store.run_store import RUN_FILE, kind_of
from alma.zoo.base import ZooModel
from alma.zoo.checkpoints import load_weights
from alma.zoo.folders import CONFIG_FILE
from alma.zoo.loading import is_trained_folder, read_model

_HINTS = frozenset(inspect.signature(Autoencoder).parameters) - {"module", "encoder", "decoder"}


def load(
    source: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | nn.Module | None = None,
    **options: Any,
) -> Autoencoder:
    """Load a model. Calling the result reconstructs images in [0, 1].

    Args:
        source: `file.py:factory` or `package.module:factory`; a folder from `alma train` or
            `alma defend`; a β-VAE, TC-VAE, NVAE or DiffAE checkpoint; or a Hugging Face name or
            folder.
        weights: A checkpoint to load into the model that a factory builds.
        base: For a defence, its base model. The default is the one that its folder names.
        options: Any keyword of `Autoencoder`, or an option of the model's family, such as `sample`.
    """
    text = os.fspath(source)
    path = Path(text).expanduser()
    if is_defence_folder(path):
        defended = restore(path, lambda stored: _base_model(path, base, stored, weights, options))
        defended._source = {"source": _absolute(text)}
        return defended
    if base is not None:
        raise AlmaError(f"{text} is not a folder from `alma defend`. Leave out --base.")
    hints = {name: options.pop(name) for name in _HINTS & options.keys()}
    if weights is not None and not names_a_factory(text):
        raise AlmaError(f"{text} brings its own weights. Use --weights only with file.py:factory.")
    if (path / RUN_FILE).is_file() and (kind := kind_of(path)) != "train":
        raise AlmaError(
            f"{text} holds a run of `alma {kind}`, and no finished model. "
            "Name a model, or repeat that command to finish it."
        )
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
    model = model._with(**hints) if hints else model
    model._source = {
        "source": _absolute(text),
        "weights": weights and _absolute(weights),
        **options,
    }
    return model.eval()


def _absolute(source: str | os.PathLike[str]) -> str:
    """Return a model's name in a form that works from any folder."""
    text = os.fspath(source)
    place, colon, name = text.rpartition(":") if names_a_factory(text) else (text, "", "")
    path = Path(place).expanduser()
    is_path = path.exists() and (not colon or place.endswith(".py"))
    return f"{path.resolve()}{colon}{name}" if is_path else text


def _base_model(
    folder: Path,
    base: str | os.PathLike[str] | nn.Module | None,
    stored: dict[str, Any] | None,
    weights: str | os.PathLike[str] | None,
    options: dict[str, Any],
) -> Autoencoder:
    if isinstance(base, nn.Module):
        return wrap(base)
    if base is not None:
        return load(base, weights=weights, **options)
    remedy = "Give it with --base, or as alma.load(folder, base=model)."
    if stored is None:
        raise AlmaError(f"The base model of {folder} was built in Python. {remedy}")
    try:
        return load(**stored | options | ({"weights": weights} if weights else {}))
    except AlmaError as error:
        cause = str(error).split(". ")[0]
        raise AlmaError(
            f"The base model of {folder} cannot be loaded: {cause}. {remedy}"
        ) from error


def _is_foreign_folder(path: Path) -> bool:
    described = (path / CONFIG_FILE).exists() or (path / "model_index.json").exists()
    return described and not is_trained_folder(path) and not (path / RUN_FILE).exists()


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
