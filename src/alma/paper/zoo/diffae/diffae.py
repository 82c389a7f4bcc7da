"""The diffusion autoencoder: a semantic code, and a UNet that it steers from noise to image."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from alma.errors import AlmaError
from alma.paper.zoo.base import ZooModel
from alma.paper.zoo.diffae import diffusion
from alma.paper.zoo.diffae.blocks import Condition, UNetBlock, group_norm, zeroed
from alma.paper.zoo.diffae.diffae_config import DiffAEConfig
from alma.paper.zoo.diffae.unet import SemanticEncoder, TimeEmbedding, downward_path, upward_path

SHORT_SAMPLER = 10
"""The most steps each way that the gradient option takes unless it is told otherwise."""


class DiffAE(ZooModel):
    family = "diffae"
    options = ("inversion_steps", "render_steps", "gradient")
    gradient_limit = 1.0
    config: DiffAEConfig
    signal_share: Tensor

    def __init__(self, config: DiffAEConfig) -> None:
        super().__init__()
        self.config = config
        self.gradient = False
        self.inversion_steps: int | None = None
        self.render_steps: int | None = None
        self.encoder = SemanticEncoder(config)
        self.time_embed = TimeEmbedding(config)
        self.input_blocks, widths, self.middle_block = downward_path(config, UNetBlock)
        self.output_blocks = upward_path(config, widths)
        last = zeroed(nn.Conv2d(widths[0], config.input_shape[0], 3, padding=1))
        self.out = nn.Sequential(group_norm(widths[0], config), nn.SiLU(), last)
        self.register_buffer("signal_share", torch.tensor(diffusion.SIGNAL_SHARE), persistent=False)

    @property
    def encoder_only(self) -> bool:
        return not self.gradient

    def check_option(self, name: str, value: object) -> None:
        if name == "gradient":
            super().check_option(name, value)
        elif isinstance(value, int):
            diffusion.time_grid(value)
        else:
            raise AlmaError(f"The option {name} is a count, not {value!r}. Give a whole number.")

    def forward(self, images: Tensor) -> Tensor:
        self.check_images(images)
        centred = 2 * images - 1
        predict = self.noise_predictor(self.encoder(centred))
        inversion_steps = self.inversion_steps or self._default(self.config.inversion_steps)
        render_steps = self.render_steps or self._default(self.config.render_steps)
        with torch.set_grad_enabled(self.gradient and torch.is_grad_enabled()):
            noise = diffusion.invert(predict, centred, inversion_steps)
            return (diffusion.render(predict, noise, render_steps) + 1) / 2

    def _default(self, steps: int) -> int:
        return min(steps, SHORT_SAMPLER) if self.gradient else steps

    def noise_predictor(self, code: Tensor) -> diffusion.NoisePredictor:
        """Return ε(·, t, code)."""

        def predict(state: Tensor, time: int) -> Tensor:
            times = torch.full((len(state),), time, device=state.device)
            if torch.is_grad_enabled():
                # Recomputed on the way back, so memory holds one call's activations at a time.
                output = checkpoint(self.unet, state, times, code, use_reentrant=False)
            else:
                output = self.unet(state, times, code)
            if not self.config.predicts_velocity:
                return output
            share = diffusion.SIGNAL_SHARE[time]
            return math.sqrt(share) * output + math.sqrt(1 - share) * state

        return predict

    def unet(self, signal: Tensor, times: Tensor, code: Tensor) -> Tensor:
        condition = Condition(self.time_embed(times, signal.dtype), code)
        skips = []
        for stage in self.input_blocks:
            signal = stage(signal, condition)
            skips.append(signal)
        signal = self.middle_block(signal, condition)
        for stage in self.output_blocks:
            signal = stage(torch.cat([signal, skips.pop()], 1), condition)
        return self.out(signal)

    def training_loss(self, images: Tensor, done: float) -> Tensor:
        centred = 2 * images - 1
        noise = torch.randn_like(centred)
        times = torch.randint_like(centred[:, 0, 0, 0], diffusion.TIMES, dtype=torch.long)
        share = self.signal_share[times][:, None, None, None]
        signal_scale, noise_scale = share.sqrt(), (1 - share).sqrt()
        noisy = signal_scale * centred + noise_scale * noise
        velocity = signal_scale * noise - noise_scale * centred
        target = velocity if self.config.predicts_velocity else noise
        return functional.mse_loss(self.unet(noisy, times, self.encoder(centred)), target)

    def latent_names(self) -> list[str]:
        return ["encoder"]

    def layer_names(self) -> list[str]:
        """Name the members of the encoder's three parts, as the ALMA authors do."""
        return [
            f"encoder.{part}.{member}"
            for part, members in self.encoder.named_children()
            for member, _ in members.named_children()
        ]
