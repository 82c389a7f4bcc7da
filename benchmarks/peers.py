"""PGD as a bare loop, with momentum, in Foolbox and in ART, and the ALMA authors' step.

Each PGD gets frozen weights, a cached clean output and one batch.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn


def bare_pgd(
    model: nn.Module, images: Tensor, eps: float, steps: int, size: float, raw: bool = False
) -> Tensor:
    """One forward pass, one backward pass to the input, and a sign step. Nothing else."""
    low, high = (side if raw else side.clamp(0, 1) for side in (images - eps, images + eps))
    torch.manual_seed(0)
    clean, attacked = model(images), low + torch.rand_like(low) * (high - low)
    for _ in range(steps):
        loss = nn.functional.mse_loss(model(attacked.requires_grad_()), clean, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, attacked)
        attacked = attacked.detach().add_(gradient.sign_(), alpha=size * eps).clamp_(low, high)
    return attacked


def momentum_pgd(model: nn.Module, images: Tensor, eps: float, steps: int, size: float) -> Tensor:
    clean = model(images)
    return momentum_ascent(
        lambda point: (model(point) - clean).flatten(1).norm(dim=1), images, eps, steps, size
    )


def momentum_ascent(
    loss: Callable[[Tensor], Tensor], images: Tensor, eps: float, steps: int, size: float
) -> Tensor:
    """What an expert would write: momentum ½, steps that shrink, and each input's best point."""
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    torch.manual_seed(0)
    attacked = low + torch.rand_like(low) * (high - low)
    each = (-1,) + (1,) * (images.ndim - 1)
    best, highest, velocity = (
        attacked,
        torch.full_like(images.flatten(1)[:, 0], -torch.inf),
        0 * images,
    )

    def scored(point: Tensor) -> Tensor:
        nonlocal best, highest
        damage = loss(point)
        best = point.detach().where((damage > highest).view(each), best)
        highest = highest.maximum(damage.detach())
        return damage

    for length in torch.linspace(size * eps, 0.03 * eps, steps).tolist():
        (gradient,) = torch.autograd.grad(scored(attacked.requires_grad_()).sum(), attacked)
        velocity = velocity / 2 + gradient / gradient.flatten(1).norm(1, dim=1).view(each)
        attacked = (attacked.detach() + length * velocity.sign()).clamp(low, high)
    scored(attacked)
    return best


def foolbox_pgd(model: nn.Module, images: Tensor, eps: float, steps: int, size: float) -> Tensor:
    import eagerpy
    import foolbox

    clean = eagerpy.astensor(model(images))

    class OutputPGD(foolbox.attacks.LinfPGD):
        def get_loss_fn(self, model, labels):
            return lambda inputs: (model(inputs) - clean).square().sum()

    torch.manual_seed(0)
    unused = foolbox.criteria.Misclassification(images.new_zeros(len(images)).long())
    posed = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
    return OutputPGD(rel_stepsize=size, steps=steps).run(posed, images, unused, epsilon=eps)


def art_pgd(model: nn.Module, images: Tensor, eps: float, steps: int, size: float) -> Tensor:
    """ART's regressor returns a zero perturbation, so each output value poses as a class."""
    from art.attacks.evasion import ProjectedGradientDescentPyTorch
    from art.estimators.classification import PyTorchClassifier

    posed = nn.Sequential(model, nn.Flatten())
    clean = posed(images).cpu().numpy()
    loss, shape = nn.MSELoss(reduction="sum"), tuple(images.shape[1:])
    kind = "cpu" if images.is_cpu else "gpu"
    classifier = PyTorchClassifier(
        posed, loss, shape, clean.shape[1], clip_values=(0, 1), device_type=kind
    )
    attack = ProjectedGradientDescentPyTorch(
        classifier,
        eps=eps,
        eps_step=size * eps,
        max_iter=steps,
        num_random_init=1,
        batch_size=len(images),
        verbose=False,
    )
    np.random.seed(0)
    return torch.from_numpy(attack.generate(images.cpu().numpy(), clean)).to(images)


def authors_step(vae: nn.Module, images: Tensor, delta: Tensor, adam: torch.optim.Adam) -> None:
    """Trainable weights, and both passes run once for the layers and again for the output."""
    attacked, clean, layers = images + delta, images, []
    for layer in (*vae.encoder, vae.fc1, vae.fc3, *vae.decoder):
        attacked, clean = layer(attacked), layer(clean)
        layers.append(nn.functional.mse_loss(attacked, clean))
    output = nn.functional.mse_loss(vae(images + delta), vae(images))
    adam.zero_grad()
    (-output * torch.stack(layers[:-1]).mean()).backward()
    adam.step()
