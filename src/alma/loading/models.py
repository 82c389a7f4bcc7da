"""Turn whatever the user calls a model into an `Autoencoder`."""

import os
import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from alma.auditing.store.contents import RUN_FILE
from alma.auditing.store.run_store import RunStore
from alma.defence.defended import Defended, is_defence_folder, restore
from alma.deployed.fitted_detectors import behind_scalers, from_pyod, is_of, steps_of
from alma.deployed.keras import from_keras, is_keras_model
from alma.deployed.model_files import read_deployed
from alma.errors import AlmaError
from alma.loading import adapters
from alma.loading.factories import build_from_factory, files_run_by, names_a_factory
from alma.model import Autoencoder
from alma.model.assembly import NotAModel, innermost
from alma.model.fingerprints import weights_digest
from alma.model.hints import Hints, plain_names
from alma.model.restore import one_at_a_time
from alma.model.weights.checkpoints import load_weights, weights_file
from alma.paper.zoo.base import ZooModel
from alma.paper.zoo.recognition import UnknownWeights, is_trained_folder, read_model
from alma.paper.zoo.trained_folder import CONFIG_FILE
from alma.text import printable

_NOT_ASKED = "which you did not ask for"


@one_at_a_time()
def load(
    source: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | nn.Module | None = None,
    run_code: bool = False,
    **options: Any,
) -> Autoencoder:
    """Load a model. Calling the result reconstructs images in [0, 1].

    Args:
        source: `file.py:factory` or `package.module:factory`; a folder from `alma train` or
            `alma defend`; an ONNX, Keras or TFLite file; a β-VAE, TC-VAE, NVAE or DiffAE
            checkpoint; or a Hugging Face folder or name, as in
            owner/model, owner/model/subfolder or owner/model@revision.
        weights: A checkpoint to load into the model that a factory builds.
        base: For a defence, its base model. The default is the checkpoint that its folder names.
        run_code: Let a defence's folder have the `file.py:factory` that it names run. That file is
            first named on standard error, and one inside the folder is never run.
        options: Any keyword of `Autoencoder`, or an option of the model's family, such as `sample`.
            Hugging Face models take `subfolder`, `revision` and `variant`.
    """
    return _load(os.fspath(source), weights, base, options, run_code, named_by=())


def _load(
    text: str, weights: Any, base: Any, options: Any, run_code: bool, named_by: tuple[Path, ...]
) -> Autoencoder:
    """`named_by` are the defence folders that led to `text`, where the user did not give it."""
    path = Path(text).expanduser()

    def find_base(stored: dict[str, Any] | None) -> Autoencoder:
        if isinstance(base, nn.Module):
            return wrap(base)
        if base is not None:
            return _load(os.fspath(base), weights, None, options, run_code, ())
        remedy = "Give it with --base, or as alma.load(folder, base=model)."
        if stored is None or path.resolve() in named_by:
            raise AlmaError(f"The base model of {path} was built in Python. {remedy}")
        own, folders = stored | options, (*named_by, path.resolve())
        start = own.pop("working_folder", None)
        source, saved = (_found(own.pop(key, None), text, start) for key in ("source", "weights"))
        try:
            return _load(str(source), weights or saved, None, own, run_code, folders)
        except AlmaError as error:
            cause = str(error).split(". ")[0]
            if cause.endswith(_NOT_ASKED):
                remedy += " If you trust the folder, add --run-code (run_code=True)."
            raise AlmaError(
                f"The base model of {path} cannot be loaded: {cause}. {remedy}"
            ) from error

    if is_defence_folder(path):
        defended = restore(path, find_base)
        files = [*defended.about.files, path / RUN_FILE]
        return defended.described(source={"source": text}, files=files, working_folder=Path.cwd())
    if base is not None:
        raise AlmaError(f"{text} is not a folder from `alma defend`. Leave out --base.")
    keywords = {field.name for field in fields(Hints)} | {"arguments", "scaler"}
    hints = {name: options.pop(name) for name in keywords & options.keys()}
    if weights is not None and not names_a_factory(text):
        raise AlmaError(f"{text} brings its own weights. Use --weights only with file.py:factory.")
    if (path / RUN_FILE).is_file() and (kind := RunStore(path).record()["kind"]) != "train":
        raise AlmaError(
            f"{text} holds a run of `alma {kind}`, and no finished model. "
            "Name a model, or repeat that command to finish it."
        )
    if path.is_file() and path.suffix == ".py":
        raise AlmaError(f"Say which function in {text} builds the model, as in {text}:make_model.")
    used = [
        path,
        path / RUN_FILE,
        *([weights_file(Path(weights).expanduser())[0]] if weights else []),
    ]
    if path.is_file() or (
        path.is_dir() and not ("subfolder" in options or _is_foreign_folder(path))
    ):
        model = _from_file(path, options)
    elif unknown := [k for k in options if names_a_factory(text) or k not in adapters.OPTIONS]:
        raise AlmaError(f"{text} has no option {unknown[0]!r}. Leave it out.")
    elif names_a_factory(text):
        used += files_run_by(text)
        if named_by:
            _announce(text, named_by, run_code)
        model = _from_factory(text, weights)
    else:
        model = adapters.load_pretrained(text, **options)
    call = {"source": text, "weights": weights and os.fspath(weights), **options}
    model.described(working_folder=Path.cwd())
    used += model.about.files
    model.described(source=call, files=used, loaded=weights_digest(model.module.state_dict()))
    return _with_hints(model, hints).eval()


def _from_file(path: Path, options: dict[str, Any]) -> Autoencoder:
    model = read_deployed(path) if path.is_file() else None
    try:
        if model is None:
            return wrap(read_model(path, **options))
    except UnknownWeights as error:
        if (model := adapters.read_vae(error.weights, path)) is None:
            raise
    if options:
        raise AlmaError(f"{path} has no option {next(iter(options))!r}. Leave it out.")
    return model


def _with_hints(model: Autoencoder, hints: dict[str, Any]) -> Autoencoder:
    """Apply hints, which may name layers as the model does, without the prefix of its adapter."""
    known, scaler = dict(model.module.named_modules()), hints.pop("scaler", None)
    prefixes = ["", *(f"{name}." for name, _ in list(model.module.named_children())[:1])]
    if not type(model.module).__module__.startswith(adapters.__name__):
        prefixes = [""]
    elif model.hints.output is None and isinstance(hints.get("output"), str | int):
        del hints["output"]  # this adapter returns the reconstruction alone

    def full(name: str) -> str:
        return next((p + name for p in prefixes if p + name.partition("#")[0] in known), name)

    for hint in ("latent", "layers"):
        if names := plain_names(hints.get(hint)):
            hints[hint] = list(map(full, names))
    if hints.get("surrogates"):
        hints["surrogates"] = {full(name): f for name, f in hints["surrogates"].items()}
    # A range is given in place of a normalisation that was only guessed.
    if "value_range" in hints and model.about.units == "guessed":
        hints = {"mean": None, "std": None} | hints
    changed = model.changed(**hints) if hints else model
    return behind_scalers(changed, [scaler]) if scaler is not None else changed


def _announce(factory: str, folders: tuple[Path, ...], run_code: bool) -> None:
    """Say what a defence folder is about to have run, or refuse. It may be a stranger's."""
    files = files_run_by(factory)
    # A module's own imports are looked up in the working folder first.
    places = files if factory.rpartition(":")[0].endswith(".py") else [*files, Path.cwd()]
    for place in places:
        parents = () if ".." in place.parts else place.parents  # for a link that lies inside
        ways = [way.resolve() for way in (place, *parents)]
        if any(way.is_relative_to(folder) for way in ways for folder in folders):
            raise AlmaError(f"it would run code from {place}, inside the defence's own folder. ")
    named = factory if files == places else f"{factory} ({', '.join(map(str, files))})"
    if not run_code:
        raise AlmaError(f"it would run {named}, {_NOT_ASKED}. ")
    print(printable(f"Running {named}, which {folders[-1]} names as its base."), file=sys.stderr)


def _found(name: str | None, folder: str, start: str | None) -> str | None:
    """Return a name that a defence stores, as it is from here.

    It was typed in a working folder, which lies at `start` from the defence's own.
    """
    if name is None or start is None:
        return name
    place = name.rpartition(":")[0] if re.search(r"\.\w+:[\w.]+$", name) else name
    there = Path(folder, start, place).expanduser()
    if Path(place).expanduser().is_absolute() or not there.exists():
        return name
    return (
        name if there.resolve() == Path(place).resolve() else Path(folder, start, name).as_posix()
    )


def _is_foreign_folder(path: Path) -> bool:
    marks = (CONFIG_FILE, "model_index.json", f"vae/{CONFIG_FILE}")
    described = any((path / mark).exists() for mark in marks)
    return described and not is_trained_folder(path) and not (path / RUN_FILE).exists()


def _from_factory(text: str, weights: str | os.PathLike[str] | None) -> Autoencoder:
    built = build_from_factory(text)
    if isinstance(built, tuple | list) and len(built) == 2 and len(steps_of(built)) == 1:
        built = Autoencoder(*built)
    if isinstance(built, torch.export.ExportedProgram):
        built = built.module()
    if not isinstance(built, nn.Module):
        try:
            built = wrap(built)
        except NotAModel:
            raise AlmaError(
                f"{text} gives a {type(built).__name__}. It must return a torch.nn.Module, a "
                "function of a batch, or a fitted detector."
            ) from None
    if weights is not None:
        module = built.module if isinstance(built, Autoencoder) else built
        load_weights(module, Path(weights).expanduser())
    return wrap(built)


def wrap(model: Any) -> Autoencoder:
    *scalers, model = steps_of(model)
    if scalers:
        return behind_scalers(wrap(model), scalers)
    if is_of("pyod", model, "BaseDetector"):
        return from_pyod(model)
    inner = innermost(model)
    if isinstance(inner, nn.Module) and any(weight.is_meta for weight in inner.parameters()):
        raise AlmaError("The model is on the meta device, with no weights. Load them (--weights).")
    if isinstance(inner, Autoencoder) and is_keras_model(inner.module):
        return inner.changed(from_keras(inner.module).module)  # so that its layers are seen
    if isinstance(inner, Autoencoder):
        return inner.audited if isinstance(inner, Defended) else inner
    if isinstance(inner, ZooModel):
        names: Any = {"latent": inner.latent_names(), "layers": inner.layer_names()}
        wrapped = Autoencoder(inner, encoder_only=inner.encoder_only, **names)
        note = f"It is a {inner.family} model."
        return wrapped.described(note, input_shape=inner.input_shape, units="known")
    return adapters.adapt(inner) or Autoencoder(model)
