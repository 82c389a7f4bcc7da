"""What every model of the zoo offers to an audit and to training."""

import math
from typing import Any

from torch import Tensor, nn

from alma.errors import AlmaError

Shape = tuple[int, int, int]
"""Channels, height and width of one image."""


class ZooModel(nn.Module):
    """An autoencoder from images in [0, 1] to reconstructions in [0, 1]."""

    family: str
    config: Any
    """A frozen dataclass of JSON values, from which the constructor rebuilds the model."""

    options: tuple[str, ...] = ()
    """The attributes that `configure` may set."""

    gradient_limit = math.inf
    """The norm to which training clips the gradient."""

    training_set_size = 1
    """Set by training, for losses that estimate a sum over all images from one batch."""

    @property
    def input_shape(self) -> Shape:
        return self.config.input_shape

    @property
    def encoder_only(self) -> bool:
        """Whether attacks should by default differentiate only up to the last latent."""
        return False

    def training_loss(self, images: Tensor, done: float) -> Tensor:
        """Return the scalar to minimise, when the share `done` of training has passed."""
        raise NotImplementedError

    def latent_names(self) -> list[str]:
        """Name the submodules whose outputs are the latents, in execution order."""
        raise NotImplementedError

    def layer_names(self) -> list[str] | None:
        """Name the submodules for a layer-wise attack; None means every convolution and linear."""
        return None

    def configure(self, **options: object) -> None:
        """Change how the model reconstructs. Nothing changes if any option is refused."""
        for name, value in options.items():
            if name not in self.options:
                remedy = f"Choose from {', '.join(self.options)}" if self.options else "Omit it"
                raise AlmaError(f"A {self.family} model has no option {name!r}. {remedy}.")
            self.check_option(name, value)
        for name, value in options.items():
            setattr(self, name, value)

    def check_option(self, name: str, value: object) -> None:
        """Refuse a value that does not suit the option, which by default is True or False."""
        if not isinstance(value, bool):
            raise AlmaError(f"The option {name} is on or off, not {value!r}. Give True or False.")

    def check_images(self, images: Tensor) -> None:
        """Refuse a batch of another shape than the weights were made for."""
        if tuple(images.shape[1:]) != self.input_shape:
            raise AlmaError(
                f"This {self.family} model takes batches of {spell(self.input_shape)} images, "
                f"not a {spell(tuple(images.shape))} tensor. Resize or convert the images."
            )


def spell(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def require_paper_shape(family: str, shape: Shape, paper_shape: Shape) -> None:
    if shape != paper_shape:
        raise AlmaError(
            f"The paper's {family} takes {spell(paper_shape)} images, not {spell(shape)}. "
            "Resize or convert the images, or use the small architecture."
        )


def require_sides_divisible(family: str, shape: Shape, factor: int) -> None:
    if shape[1] % factor or shape[2] % factor:
        raise AlmaError(
            f"The small {family} needs sides that are multiples of {factor}, not "
            f"{spell(shape[1:])}. Resize the images, for example to 32×32."
        )
