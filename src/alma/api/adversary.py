"""alma's attack, for the user's own training loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from alma.api.jobs import job_for
from alma.api.keywords import Limits
from alma.data.samples import check_range
from alma.defence.attacker import Attacker
from alma.defence.plan import LIMITS
from alma.errors import AlmaError, require_positive
from alma.loading.feasible_rows import require_one_hot
from alma.loading.models import wrap
from alma.model.restore import borrowed, is_unbuilt, one_at_a_time
from alma.model.served import require_trainable
from alma.option_groups import takes
from alma.problem.goals.goal import Goal
from alma.problem.threats.eps import DEFAULT_EPS, parse_number
from alma.problem.threats.threat import Threat
from alma.rows import derive_seed


class Adversary:
    """A short attack on `model` as its weights are now. It examines the model on the first batch.

        adversary = alma.Adversary(model, eps=8 / 255)
        loss = task_loss + weight * adversary.loss(batch)

    Its passes run in evaluation mode and without autocast. They leave the model's modes, gradients
    and buffers, and the global random state, as they were.
    """

    @takes(Threat, *LIMITS)
    def __init__(
        self,
        model: nn.Module,
        eps: float | str = DEFAULT_EPS,
        *,
        goal: Goal | Callable[..., Tensor] | str | None = None,
        steps: int | None = None,
        seed: int = 0,
        **options: Unpack[Limits],
    ) -> None:
        """`steps` are those of each attack: by default 3, or 6 for a goal with a direction."""
        require_positive("steps", steps)
        self._model, self._eps, self._steps, self._seed = (
            wrap(model),
            parse_number(eps),
            steps,
            seed,
        )
        require_trainable(self._model.module)
        self._options = {**options, "goal": goal}
        parallel = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        self._group = next((m.process_group for m in parallel), None)
        self._attacker: Attacker | None = None

    @one_at_a_time()
    def __call__(self, batch: Tensor) -> Tensor:
        """Return the attacked batch, x′. It is exactly legal, and has no gradient."""
        with self._attacking(batch) as (attacker, clean, seed):
            return self._attacked(attacker, clean, seed).to(batch.device)

    @one_at_a_time()
    def loss(self, batch: Tensor) -> Tensor:
        """Return the goal's mean loss at x′: for damage, ‖Y(x′) − Y(x)‖₂, through both passes.

        Its gradient reaches the model's trainable weights, also through rounding and codebooks.
        """
        learns = torch.is_grad_enabled()
        weights = [weight for weight in self._model.parameters() if weight.requires_grad and learns]
        with self._attacking(batch) as (attacker, clean, seed):
            problem, rows = attacker.problem, range(len(clean))
            attacked, goal = self._attacked(attacker, clean, seed), problem.goal
            attacker.weights = weights
            wanted = replace(
                goal.wanted, output=goal.wanted.output and not problem.tracer.encoder_only
            )
            with attacker.learning():
                width = attacker.relaxation(0.5)[0]
                first = attacker.clean_pass(clean, rows, seed, wanted, width)
                second = attacker.attacked_pass(attacked, first, wanted, width)
                value = attacker.loss(second, first).mean()
                # Taken now, since the user's next pass may change what a graph would hold on to.
                gradients = attacker.gradients(value)
        if self._group is not None and weights:
            gradients = _averaged(gradients, weights, self._group)
        return _WithGradients.apply(value.detach(), gradients, *weights)

    def _attacked(self, attacker: Attacker, clean: Tensor, seed: int) -> Tensor:
        rows, module = range(len(clean)), attacker.problem.tracer.model.module
        with attacker.search.execution.applied_to(module):
            delta = attacker.attack(clean, rows, seed)
        return attacker.problem.threat.apply(clean, rows, delta).contiguous()

    @contextmanager
    def _attacking(self, batch: Tensor) -> Iterator[tuple[Attacker, Tensor, int]]:
        if not (
            isinstance(batch, Tensor)
            and batch.is_floating_point()
            and batch.ndim > 1
            and len(batch)
        ):
            raise AlmaError("Give the batch as one tensor of floats, with a row for each input.")
        device = self._model.placement()[0] or batch.device
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            clean = batch.detach().to(
                device, torch.promote_types(batch.dtype, torch.float32), copy=True
            )
            if not clean.isfinite().all():
                raise AlmaError("The batch holds NaN or infinity. Remove or fill those.")
            if self._attacker is None or self._attacker.problem.tracer.device != device:
                self._attacker = self._examined(clean)
            if self._attacker.problem.threat.bounded:
                check_range(clean)
            if self._attacker.problem.threat.category:
                require_one_hot(self._attacker.problem.threat, clean, range(len(clean)))
            # A start that follows the batch and the weights needs no state to resume from.
            weights = list(self._model.parameters())
            sums = [float(t.detach().double().sum()) for t in (clean, *weights[:1], *weights[-1:])]
            goal = self._attacker.problem.goal
            with borrowed(self._model.module, device, copy_weights=False), goal.frozen(device):
                yield self._attacker, clean, derive_seed(self._seed, *sums)

    def _examined(self, clean: Tensor) -> Attacker:
        if is_unbuilt(self._model.module):
            raise AlmaError("The model's lazy layers have no weights yet. Call it once first.")
        job = job_for(self._model, clean, self._eps, self._options | {"limit": len(clean)})
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        with job.traced() as tracer:
            problem = job.attack(tracer).problem
            return Attacker(problem, job.samples, weights, self._steps, 1, self._seed)


class _WithGradients(torch.autograd.Function):
    """A value whose gradients are already known."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: Any, *weights: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, scale: Tensor) -> Any:
        return None, None, *(g if g is None else g * scale.to(g) for g in context.gradients)


def _averaged(
    gradients: Sequence[Tensor | None], weights: Sequence[Tensor], group: Any
) -> list[Tensor | None]:
    """Average over the processes, which DistributedDataParallel does only after its own forward."""
    parts = zip(gradients, weights, strict=True)
    flat = [(torch.zeros_like(w) if g is None else g).flatten().float() for g, w in parts]
    total = torch.cat([*flat, flat[0].new_tensor([g is not None for g in gradients])])
    distributed.all_reduce(total, group=group)
    *means, used = (total / group.size()).split([*map(len, flat), len(flat)])
    found = zip(means, used.tolist(), weights, strict=True)
    return [mean.reshape(w.shape).to(w) if share else None for mean, share, w in found]
