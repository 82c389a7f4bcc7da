"""Classifiers and feature models of transformers, with preprocessing that has a gradient."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from alma.errors import AlmaError, first_line
from alma.loading.adapters.libraries import build, exported, quiet
from alma.loading.adapters.repository import Repository
from alma.model.restore import seeded
from alma.model.second_model import SecondModel

_MODES = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}
"""By Pillow's number."""
_WARPED_FROM = 384
"""From this side on, processors with a `crop_pct` resize to a square and do not crop."""
_SAME = 0.04
"""The mean difference from the library's own preprocessing that rounding explains, in its stds."""
_EARLY_LAYERS = 3
"""Features are read after so many layers. Deeper ones tell more of what than of how it looks."""


def load(name: str, reads_features: bool) -> SecondModel:
    repository = Repository.named(name)
    config = repository.read(repository.subfolder, "config.json") or {}
    kind = str((config.get("architectures") or [""])[0])
    if not (kind.isidentifier() and exported("transformers", kind)):
        raise AlmaError(
            f"{name} cannot be reached, or is no model of transformers. Check the name, or build "
            "the model in a function and give file.py:factory."
        )
    with seeded(0):
        model, _ = build("transformers", kind, repository, repository.subfolder, [None])
    return wrap(model.eval(), reads_features, True, repository)


def wrap(
    model: Any, reads_features: bool, is_ours: bool, repository: Repository | None = None
) -> SecondModel:
    name = repository.name if repository else model.name_or_path or type(model).__name__
    prepare = _preparation(repository or _home_of(model))
    if reads_features:
        takes = inspect.signature(model.base_model.forward).parameters
        more = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}

        def features(pictures: Tensor) -> Any:
            found = model.base_model(prepare.scaled(pictures), output_hidden_states=True, **more)
            return found.hidden_states[:_EARLY_LAYERS]

        return SecondModel(model, name, features, is_ours=is_ours)
    if "ForImageClassification" in type(model).__name__:
        classes = tuple(model.config.id2label[n] for n in range(model.config.num_labels))
        return SecondModel(model, name, lambda x: model(prepare(x)).logits, classes, False, is_ours)

    def embedding(pictures: Tensor) -> Tensor:
        if hasattr(model, "get_image_features"):
            found = model.get_image_features(prepare(pictures))
        else:
            found = model.base_model(prepare(pictures))
        if isinstance(found, Tensor):
            return found
        pooled = getattr(found, "pooler_output", None)
        return found.last_hidden_state.mean(1) if pooled is None else pooled

    return SecondModel(model, name, embedding, (), True, is_ours)


@dataclass(frozen=True)
class _Preparation:
    """What an image processor does to pictures in [0, 1]."""

    size: tuple[int, int] | int | None
    """Both sides, or the shorter one."""
    mode: str
    crop: tuple[int, int] | None
    mean: Any
    std: Any

    def __call__(self, pictures: Tensor) -> Tensor:
        pictures, sides = pictures.clamp(0, 1), pictures.shape[2:]
        if self.size is not None:
            size = self.size
            wanted = (
                [size * side // min(sides) for side in sides] if isinstance(size, int) else size
            )
            is_smooth = self.mode != "nearest-exact"
            pictures = interpolate(pictures, wanted, mode=self.mode, antialias=is_smooth)
        for axis, side in zip((2, 3), self.crop or (), strict=False):
            pictures = pictures.narrow(axis, (pictures.shape[axis] - side) // 2, side)
        return self.scaled(pictures)

    def scaled(self, pictures: Tensor) -> Tensor:
        mean, std = (pictures.new_tensor(part).view(-1, 1, 1) for part in (self.mean, self.std))
        return (pictures.clamp(0, 1) - mean) / std


def _home_of(model: Any) -> Repository:
    if not model.name_or_path:
        raise AlmaError(
            "The second model was not loaded from a folder or a hub, so its preprocessing is "
            "unknown. Wrap it in a module that prepares pictures in [0, 1] and returns its logits."
        )
    return Repository.named(model.name_or_path)


def _preparation(repository: Repository) -> _Preparation:
    """Read the library's processor, and confirm on one picture that ours does the same."""
    place = {"revision": repository.revision, "subfolder": repository.subfolder}
    try:
        with quiet("transformers", keep_bars=False):
            reader = exported(
                "transformers.models.auto.image_processing_auto", "AutoImageProcessor"
            )
            processor = reader.from_pretrained(repository.name, trust_remote_code=False, **place)
        ours, picture = _like(processor), _test_picture()
        pixels = (255 * picture[0]).round().byte().permute(1, 2, 0).numpy()
        theirs = processor(pixels, return_tensors="pt")["pixel_values"]
        differs = (ours(picture) - theirs).abs().mean() > _SAME * theirs.std()
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError) as error:
        raise _not_followed(repository, first_line(error)) from error
    if differs:
        raise _not_followed(repository, "ours gives other values")
    return ours


def _like(processor: Any) -> _Preparation:
    def sides(given: Any) -> Any:
        given = dict(given)
        return given.get("shortest_edge") or (given["height"], given["width"])

    size = sides(processor.size) if processor.do_resize else None
    crop = sides(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    if isinstance(size, int) and (share := getattr(processor, "crop_pct", None)):
        size, crop = (
            (int(size / share), (size, size)) if size < _WARPED_FROM else ((size, size), None)
        )
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return _Preparation(size, _MODES[int(processor.resample)], crop, mean, std)


def _test_picture() -> Tensor:
    """Smooth blobs, in which a wrong scale or crop shows, and a resampler's rounding does not."""
    blobs = torch.rand(1, 3, 12, 16, generator=torch.Generator().manual_seed(0), device="cpu")
    return interpolate(blobs, (120, 160), mode="bilinear")


def _not_followed(repository: Repository, cause: str) -> AlmaError:
    return AlmaError(
        f"alma cannot follow the preprocessing of {repository.name} ({cause}). Wrap the model in a "
        "module that prepares pictures in [0, 1] with PyTorch, and give that, or file.py:factory."
    )
