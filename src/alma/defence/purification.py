"""The baseline: latent purification by Hamiltonian Monte Carlo (Kuzina, Welling, Tomczak, 2022)."""

from typing import Any

import torch
from torch import Tensor, nn

from alma.model import Autoencoder
from alma.model.eager import is_recurrent, without_cudnn
from alma.model.nested import map_tensors
from alma.model.returns import first_tensor
from alma.rows import row_sum, spread

TRAJECTORIES = 2
LEAPFROGS = 4


class Purified(nn.Module):
    """Start at the encoder's code, move it by HMC on log p(x | z) + log p(z), and decode it.

    The likelihood is Gaussian and the prior standard normal, as in a Gaussian VAE. The leapfrog
    steps are differentiable, so an attack adapts to them.
    """

    variance: Tensor
    step_size: Tensor

    def __init__(self, base: Autoencoder, latent: str) -> None:
        super().__init__()
        self.base, self.latent = base, latent
        self._recurrent = is_recurrent(base.module)
        self.code = nn.Identity()
        self.register_buffer("variance", torch.ones(()))
        self.register_buffer("step_size", torch.zeros(()))

    def forward(self, images: Tensor) -> Tensor:
        code = self.encode(images)
        for _ in range(TRAJECTORIES):
            proposal, gain = self.propose(images, code)
            accepted = torch.rand_like(gain).log() < gain.detach()
            code = torch.where(spread(accepted, code), proposal, code)
        return self._run(images.detach(), self.code(code))[1]

    def encode(self, images: Tensor) -> Tensor:
        return self._run(images, None)[0]

    def propose(self, images: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """Return the end of one trajectory, and the log of its chance to be accepted."""
        momentum = torch.randn_like(code)
        density, slope = self._log_density(images, code)
        start = density - row_sum(momentum.square()) / 2
        for _ in range(LEAPFROGS):
            momentum = momentum + self.step_size / 2 * slope
            code = code + self.step_size * momentum
            density, slope = self._log_density(images, code)
            momentum = momentum + self.step_size / 2 * slope
        return code, density - row_sum(momentum.square()) / 2 - start

    def _log_density(self, images: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        attacked = torch.is_grad_enabled() and code.requires_grad
        with torch.inference_mode(False), torch.enable_grad():
            code = code if attacked else code.detach().clone().requires_grad_()
            output = self._run(images.detach().clone(), code)[1]
            error = row_sum((output - self.base.reconstructed(images.clone())).square())
            density = -error / (2 * self.variance) - row_sum(code.square()) / 2
            (slope,) = torch.autograd.grad(density.sum(), code, create_graph=attacked)
        return density.detach(), slope

    def _run(self, images: Tensor, replacement: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the base model's latent, and its output with `replacement` for that latent."""
        codes = []

        def swap(module: nn.Module, args: Any, returned: Any) -> Any:
            own = first_tensor(returned)
            assert own is not None  # or it would not be the latent
            codes.append(own.clone())
            if replacement is None:
                return None
            return map_tensors(lambda t: replacement.clone() if t is own else t, returned)

        latent = self.base.module.get_submodule(self.latent)
        with latent.register_forward_hook(swap), without_cudnn(self._recurrent):
            output = self.base(images)
        return codes[0], output

    def calibrate(self, images: Tensor) -> None:
        """Fit the pixel variance, and take the longest step that is accepted four times in five."""
        with torch.no_grad():
            errors = self.base(images) - self.base.reconstructed(images)
            self.variance.fill_(errors.square().mean().clamp(min=1e-6))
            code = self.encode(images)
            for halvings in range(24):
                self.step_size.fill_(0.7**halvings)
                if self.propose(images, code)[1].clamp(max=0).exp().nan_to_num().mean() >= 0.8:
                    return
