"""Load a Hugging Face model by its name or folder, as the class that its config names."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alma.errors import AlmaError
from alma.loading.adapters import masked
from alma.loading.adapters.classes import autoencoder_class
from alma.loading.adapters.libraries import build, exported
from alma.loading.adapters.objects import adapt
from alma.loading.adapters.repository import Repository
from alma.model import Autoencoder
from alma.model.restore import seeded

OPTIONS = ("subfolder", "revision", "variant")
_SUBFOLDERS = ("", "vae", "vqvae", "movq")
"""A model's own folder, then the places where pipelines usually keep their autoencoder."""
_READ = (
    "AutoencoderKL and the other autoencoders of diffusers, ViTMAEForPreTraining, and audio codecs "
    "such as EncodecModel"
)
_WEIGHTS = re.compile(
    r"(diffusion_pytorch_|pytorch_)?model(\.(?P<variant>\w+))?(-\d+-of-\d+)?"
    r"(\.(?P<later>\w+))?\.(safetensors|bin)"
)


def load_pretrained(
    name: str, subfolder: str | None = None, revision: str | None = None, variant: str | None = None
) -> Autoencoder:
    """Load a model, or a pipeline's autoencoder, from the Hub or from a folder."""
    repository = Repository.named(name)
    repository.subfolder = subfolder or repository.subfolder
    repository.revision = revision or repository.revision
    # The libraries initialise weights at random before they read them.
    with seeded(0):
        library, kind, place = _locate(repository)
        variants = [variant] if variant else _variants(repository, place)
        model, unused = build(library, kind, repository, place, variants)
        if kind in masked.CLASSES:
            wrapped = masked.wrap(model, repository.read(place, "preprocessor_config.json"))
        elif (adapted := adapt(model)) is None:
            raise _nothing_to_load(repository, [kind])
        else:
            wrapped = adapted
    if place != repository.subfolder:
        wrapped.described(f"It is the {place} of a pipeline, whose other parts are not audited.")
    if unused:
        wrapped.described(f"It has no use for {len(unused)} stored weights, such as {unused[0]}.")
    return wrapped


def _locate(repository: Repository) -> tuple[str, str, str]:
    """Return the autoencoder's library, its class and its subfolder."""
    others = []
    for part in _parts(repository):
        place = f"{repository.subfolder}/{part}".strip("/")
        config = repository.read(place, "config.json")
        if config is None:
            continue
        library, kind = (
            "diffusers" if "_class_name" in config else "transformers",
            _class_in(config),
        )
        if not _is_autoencoder(library, kind):
            others.append(kind)
        elif config.get("quantization_config"):
            raise AlmaError(f"{repository.name} is quantised. Give its floating-point version.")
        else:
            return library, kind, place
    raise _nothing_to_load(repository, others)


def _parts(repository: Repository) -> Iterator[str]:
    yield from _SUBFOLDERS
    index = repository.read(repository.subfolder, "model_index.json") or {}
    for name, entry in index.items():
        is_part = name.isidentifier() and isinstance(entry, list) and entry[:1] == ["diffusers"]
        if is_part and _is_autoencoder("diffusers", str(entry[-1])):
            yield name


def _is_autoencoder(library: str, kind: str) -> bool:
    if kind in masked.CLASSES or not kind.isidentifier():
        return kind in masked.CLASSES
    found = exported(library, kind)
    is_model = isinstance(found, type) and hasattr(found, "forward")
    return is_model and autoencoder_class(found, library) is not None


def _class_in(config: dict[str, Any]) -> str:
    named = config.get("_class_name") or config.get("architectures") or "(none named)"
    return str(named[0] if isinstance(named, list) else named)


def _nothing_to_load(repository: Repository, others: list[str]) -> AlmaError:
    if others:
        return AlmaError(
            f"{repository.name} is of class {others[-1]}, and alma reads {_READ}. "
            "Build any other model in a function, and give file.py:factory."
        )
    if repository.unreachable:
        return AlmaError(
            f"{repository.name} is not a path here or in the Hugging Face cache, and the Hub "
            "cannot be reached. Check the name and the connection."
        )
    return AlmaError(
        f"{Path(repository.name, repository.subfolder)} has no config.json, and no vae subfolder "
        "with one. Give a model or a pipeline that was saved with save_pretrained."
    )


def _variants(repository: Repository, place: str) -> list[str | None]:
    """Models often come with only weights such as `….fp16.safetensors`. None is the plain one."""
    if not repository.is_folder:
        return [None, "fp16", "bf16"]
    files = (_WEIGHTS.fullmatch(file.name) for file in Path(repository.name, place).iterdir())
    found = {file["variant"] or file["later"] or "" for file in files if file}
    return [min(found, default="") or None]
