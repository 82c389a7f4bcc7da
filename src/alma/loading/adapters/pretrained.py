"""Load a Hugging Face model by its name or folder, as the class that its config names."""

from pathlib import Path
from typing import Any

from alma.errors import AlmaError
from alma.loading.adapters import diffusion, masked
from alma.loading.adapters.libraries import build
from alma.loading.adapters.repository import Repository
from alma.model import Autoencoder
from alma.model.state import seeded

_CLASSES = (*diffusion.CLASSES, *masked.CLASSES)
_SUBFOLDERS = ("", "vae", "vqvae", "movq")
"""A model's own folder, then the places where pipelines keep their autoencoder."""


def load_pretrained(name: str) -> Autoencoder:
    """Load a model, or a pipeline's autoencoder, from the Hub or from a folder."""
    repository = Repository.named(name)
    # The libraries initialise weights at random before they read them.
    with seeded(0):
        kind, subfolder = _locate(repository)
        if kind in masked.CLASSES:
            # A config may name an attention kernel on the Hub, which is remote code.
            options = {"attn_implementation": "sdpa", "trust_remote_code": False}
            model, unused = build("transformers", kind, repository, subfolder=subfolder, **options)
            wrapped = masked.wrap(model, repository.read("preprocessor_config.json"))
        else:
            variant = _only_variant(Path(repository.name, subfolder))
            model, unused = build(
                "diffusers", kind, repository, subfolder=subfolder or None, variant=variant
            )
            wrapped = diffusion.wrap(model, kind)
    if subfolder:
        wrapped.described(
            f"It is the {subfolder} of a pipeline, whose other parts are not audited."
        )
    if unused:
        wrapped.described(f"It has no use for {len(unused)} stored weights, such as {unused[0]}.")
    return wrapped


def _locate(repository: Repository) -> tuple[str, str]:
    """Return the autoencoder's class and its subfolder."""
    others = []
    for subfolder in _SUBFOLDERS:
        config = repository.read(f"{subfolder}/config.json".lstrip("/"))
        if config is None:
            continue
        if (kind := _class_in(config)) not in _CLASSES:
            others.append(kind)
        elif config.get("quantization_config"):
            raise AlmaError(f"{repository.name} is quantised. Give its floating-point version.")
        else:
            return kind, subfolder
    raise _nothing_to_load(repository, others)


def _class_in(config: dict[str, Any]) -> str:
    named = config.get("_class_name") or config.get("architectures") or "(none named)"
    return str(named[0] if isinstance(named, list) else named)


def _nothing_to_load(repository: Repository, others: list[str]) -> AlmaError:
    if others:
        return AlmaError(
            f"{repository.name} is of class {others[-1]}, and alma reads {', '.join(_CLASSES)}. "
            "Build any other model in a function, and give file.py:factory."
        )
    if repository.unreachable:
        return AlmaError(
            f"{repository.name} is not a path here or in the Hugging Face cache, and the Hub "
            "cannot be reached. Check the name and the connection."
        )
    return AlmaError(
        f"{repository.name} has no config.json, and no vae subfolder with one. "
        "Give a model or a pipeline that was saved with save_pretrained."
    )


def _only_variant(folder: Path) -> str | None:
    """Pipelines are often downloaded with only weights such as `….fp16.safetensors`."""
    stem = "diffusion_pytorch_model"
    if any(folder.glob(f"{stem}.safetensors*")) or any(folder.glob(f"{stem}.bin*")):
        return None
    return min((file.name.split(".")[1] for file in folder.glob(f"{stem}.*.*")), default=None)
