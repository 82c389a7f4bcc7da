"""The masked autoencoder of transformers, `ViTMAEForPreTraining`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from alma.errors import AlmaError
from alma.loading.adapters.classes import library_class, outermost
from alma.loading.ranges import IMAGENET
from alma.model import Autoencoder

CLASSES = ("ViTMAEForPreTraining",)

_BLOCKS = ("ViTMAEEmbeddings", "ViTMAELayer", "LayerNorm", "Linear")


class MaskedAutoencoder(nn.Module):
    """Reconstruct every patch from a view of the image in which that patch is hidden.

    One view leaves holes, because the model is not trained on the patches that it sees. Filling
    them from the input would count the perturbation itself as damage, and its perfect pixels as
    quality. So further views hide what the first one showed.
    """

    def __init__(self, mae: Any) -> None:
        super().__init__()
        self.mae = mae
        embeddings = mae.vit.embeddings.patch_embeddings
        self.size, self.patches = tuple(embeddings.image_size), embeddings.num_patches
        base: Any = library_class(mae, "transformers", CLASSES)
        self.overrides_forward = type(mae).forward is not base.forward

    @property
    def hidden(self) -> int:
        """How many patches one view hides."""
        return self.patches - int(self.patches * (1 - self.mae.config.mask_ratio))

    @property
    def views(self) -> int:
        return math.ceil(self.patches / self.hidden) if self.hidden else 1

    def forward(self, images: Tensor) -> Tensor:
        self._require_size(images)
        # An image's views are neighbours in the batch, so each tap splits into a row per image.
        repeated = images.repeat_interleave(self.views, 0)
        predictions, masks = self._predict(repeated, self._draw_orders(images))
        predictions, masks = (t.unflatten(0, (-1, self.views)) for t in (predictions, masks))
        first_hidden = masks.argmax(1, keepdim=True)[..., None]
        patches = predictions.take_along_dim(first_hidden, 1).squeeze(1)
        if self.mae.config.norm_pix_loss:
            target = self.mae.patchify(images)
            spread = (target.var(-1, keepdim=True) + 1e-6).sqrt()
            patches = patches * spread + target.mean(-1, keepdim=True)
        return self.mae.unpatchify(patches)

    def _draw_orders(self, images: Tensor) -> Tensor:
        """Return each view's `noise`. The model hides the patches with the highest values."""
        ranks = torch.rand(len(images), self.patches, device=images.device).argsort(1).argsort(1)
        turns = self.hidden * torch.arange(self.views, device=images.device)
        return ((ranks[:, None] + turns[:, None]) % self.patches).flatten(0, 1).float()

    def _predict(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        if self.overrides_forward:
            returned = self.mae(images, noise=noise, return_dict=True)
            return returned.logits, returned.mask
        # The library's forward is these two calls, and then a loss that nothing here reads.
        code = self.mae.vit(images, noise=noise, return_dict=True)
        return self.mae.decoder(code.last_hidden_state, code.ids_restore).logits, code.mask

    def _require_size(self, images: Tensor) -> None:
        # The library can interpolate positions, but its decoder does so as if they were on a line.
        if images.ndim == 4 and images.shape[2:] != self.size:
            raise AlmaError(
                f"The images are {images.shape[2]}×{images.shape[3]}, but this ViT-MAE reads only "
                f"{self.size[0]}×{self.size[1]}. Resize them (--size {self.size[0]})."
            )


def wrap(mae: Any, preprocessor: Mapping[str, Any] | None = None) -> Autoencoder:
    """Wrap `mae`. `preprocessor` is the checkpoint's preprocessor_config.json, if it has one."""
    module, channels = MaskedAutoencoder(mae), mae.config.num_channels
    mean, std, origin = _normalisation(preprocessor or {}, channels)
    parts = [name for name in outermost(mae, _BLOCKS) if name.startswith(("vit.", "decoder."))]
    layers = [f"mae.{name}" for name in parts]
    wrapped = Autoencoder(module, mean=mean, std=std, latent="mae.vit.layernorm", layers=layers)
    return wrapped.described(*_notes(module), origin, input_shape=(channels, *module.size))


def _normalisation(preprocessor: Mapping[str, Any], channels: int) -> tuple[Any, Any, str]:
    """Return the mean, the std, and a sentence on where they come from."""
    if not preprocessor.get("do_normalize", True):
        return None, None, "Its preprocessor config asks for no mean and std."
    if "image_mean" in preprocessor and "image_std" in preprocessor:
        origin = "Unless given, its mean and std are those of its preprocessor config."
        return preprocessor["image_mean"], preprocessor["image_std"], origin
    if channels == 3:
        return *IMAGENET, "Unless given, its mean and std are assumed to be ImageNet's."
    return None, None, "Unless given, it is assumed to need no mean and std."


def _notes(module: MaskedAutoencoder) -> list[str]:
    notes = [f"It is a ViT-MAE that hides {module.hidden} of {module.patches} patches at random."]
    if module.hidden:
        notes.append(
            f"Each reconstruction joins the predictions for the hidden patches of {module.views} "
            "masks that together hide the whole image. No input pixels are pasted in."
        )
    if module.mae.config.norm_pix_loss:
        notes.append(
            "It predicts normalised patches (norm_pix_loss), so each patch takes its mean and "
            "variance from the input, and a change of those counts as damage."
        )
    return notes
