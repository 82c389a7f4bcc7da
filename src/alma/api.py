"""The public functions. They accept what users have, and hand the core what it needs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from alma.analysis.conditioning import profile
from alma.defence import Defended, Plan, Split, fit
from alma.defence.fitting import checked_perturbations
from alma.loading.models import wrap
from alma.loading.samples import Size, samples_for
from alma.model import traced
from alma.progress import Progress, silent
from alma.results import AttackResult, Conditioning
from alma.runs import Audit, Job, run_audit
from alma.runs.defence import run_defence
from alma.search import Batches, Campaign, Settings
from alma.threats.eps import parse_budgets, parse_number


def attack(
    model: nn.Module,
    images: Any,
    eps: float | str = 8 / 255,
    *,
    norm: str = "linf",
    objective: str = "auto",
    distance: str = "l2",
    universal: bool = False,
    effort: str = "standard",
    steps: int | None = None,
    optimizer: str = "sign",
    repairs: bool = True,
    encoder_only: bool = False,
    weighting: str = "kappa",
    estimator: str = "weight",
    kappa_cap: float | None = None,
    precision: str = "auto",
    seed: int = 0,
    batch_size: int | None = None,
    size: Size = None,
    layout: str | None = None,
    progress: Progress = silent,
) -> AttackResult:
    """Find the change of at most `eps` that moves each image's reconstruction furthest.

    The damage found is a lower bound. `audit` also checks whether it can be trusted.

    Args:
        model: An `Autoencoder`, or a module that takes and returns images in [0, 1].
        images: A tensor, an array, a path, a `Dataset` or a `DataLoader`.
        eps: The budget, in [0, 1] pixel units.
        norm: `linf` or `l2`.
        objective: `auto`, `latent`, `output`, `lma` or `alma`.
        distance: `l2`, `wasserstein`, `skl` or `cosine`.
        universal: Fit one perturbation to half the images; `held_out` marks the others.
        effort: `quick`, `standard` or `thorough`: 40, 400 or 1,600 steps.
        steps: The whole budget of gradient steps per image, in place of `effort`.
        optimizer: `sign`, `adam`, `momentum` or `lbfgs`.
        repairs: Put surrogate derivatives where the model's gradient dies.
        encoder_only: Search through the encoder alone.
        weighting: The layer weights of `objective="alma"`: `kappa` (Eq. 12), `uniform` or `random`.
        estimator, kappa_cap: How those κ are measured and capped; see `conditioning`.
        precision: `auto` lets long searches use bfloat16; `float32` does not.
        size, layout: Resize pictures, and name an array's axes, such as `nhwc`.
        progress: Called with the share of the work that is done.
    """
    settings = Settings(
        norm, objective, distance, universal, effort, steps, optimizer, repairs, encoder_only,
        weighting, estimator, kappa_cap, precision, seed,
    )  # fmt: skip
    wrapped = wrap(model)
    samples = samples_for(wrapped, images, size, layout=layout)
    with traced(wrapped, samples.probe(), encoder_only) as tracer:
        batches = Batches.suited_to(samples.shape, tracer.device, batch_size)
        return Campaign(tracer, samples, settings, parse_number(eps), batches).result(progress)


def conditioning(
    model: nn.Module,
    images: Any,
    *,
    estimator: str = "weight",
    kappa_cap: float | None = None,
    size: Size = None,
    layout: str | None = None,
    progress: Progress = silent,
) -> Conditioning:
    """Measure σ_max, σ_min and κ of every layer, in execution order.

    Args:
        estimator: `weight` decomposes each layer's weight matrix, as the paper's authors do.
            `jacobian` decomposes each layer's Jacobian at the first image, as the paper defines κ.
        kappa_cap: The largest κ that Eq. 12 takes into account (Appendix D uses 100).
    """
    wrapped = wrap(model)
    samples = samples_for(wrapped, images, size, layout=layout, limit=4)
    with traced(wrapped, samples.probe()) as tracer:
        return profile(tracer, samples.take([0]), estimator, kappa_cap, progress)


def audit(
    model: nn.Module,
    images: Any,
    eps: float | str | Sequence[float | str] = 8 / 255,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    export_png: bool = False,
    batch_size: int | None = None,
    size: Size = None,
    layout: str | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Audit:
    """Attack at each `eps`, check the verdict, measure the conditioning, and write a report.

    Args:
        out: Write finished work here as it goes, so that the same call can resume.
            Without it, call `save` on the result.
        overwrite: Replace a different run in `out`.
        export_png: Also write the attacked images as PNG files.
        settings: Any other keyword of `attack`.
    """
    wrapped = wrap(model)
    budgets, chosen = parse_budgets(eps), Settings(**settings)
    samples = samples_for(wrapped, images, size, layout=layout)
    job = Job(wrapped, samples, budgets, chosen, batch_size, export_png)
    return run_audit(job, None if out is None else Path(out), overwrite, progress)


def defend(
    model: nn.Module,
    images: Any,
    eps: float | str = 8 / 255,
    *,
    norm: str = "linf",
    method: str = "fresh",
    places: Sequence[str] | None = None,
    max_psnr_drop: float = 0.5,
    perturbations: Tensor | None = None,
    steps: int = Plan.steps,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    effort: str = "standard",
    size: Size = None,
    layout: str | None = None,
    progress: Progress = silent,
) -> Defended:
    """Return a copy of `model` with trained filters. It is an `Autoencoder`, with a `save` method.

    Args:
        images: Thousands are best. A quarter of them is kept out of training.
        method: `fresh` trains against attacks made anew through the filters. `paper` trains against
            fixed universal perturbations, and only looks like a defence. `hmc` is a baseline with
            no filters, for Gaussian VAEs.
        places: The layers to put filters before. The default follows the conditioning profile.
        max_psnr_drop: The clean quality, in dB, that the filters may cost on unseen images.
        perturbations: The universal perturbations for `paper`. The default is to fit one.
        steps: Training steps.
        out: Save the defence here with a before-and-after report. The same call can resume.
        effort: Of the report's attacks.
    """
    named = (places,) if isinstance(places, str) else None if places is None else tuple(places)
    plan = Plan(parse_number(eps), norm, method, named, max_psnr_drop, steps, seed)
    wrapped = wrap(model)
    samples = samples_for(wrapped, images, size, layout=layout)
    job = Job(wrapped, samples, (plan.eps,), Settings(norm, effort=effort, seed=seed))
    given = checked_perturbations(perturbations, samples, plan)
    if out is None:
        return fit(wrapped, Split.of(samples), plan, given, progress=progress)
    return run_defence(job, plan, given, Path(out), overwrite, progress)
