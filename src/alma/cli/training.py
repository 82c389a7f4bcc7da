"""`alma train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Context, Option

from alma.cli import options as o
from alma.cli.terminal import say, working
from alma.data import Reading, open_samples
from alma.errors import AlmaError
from alma.results import quality
from alma.rows import evenly_spaced
from alma.store import run_store as runs
from alma.zoo import training
from alma.zoo.families import FAMILIES, build

MOST_VALUES = 2**31
"""Training keeps its pictures in memory, at one byte a value."""


def train(
    context: Context,
    data: Annotated[
        str, Argument(help="A folder of pictures, an array or IDX file, or fashion-mnist.")
    ],
    out: o.Out = Path("model"),
    family: Annotated[str, Option(help=", ".join(FAMILIES) + ".")] = "beta-vae",
    architecture: Annotated[str, Option(help="small, or paper for the published one.")] = "small",
    steps: Annotated[int, Option(help="Training steps.")] = training.Recipe.steps,
    batch_size: Annotated[int, Option(help="Pictures per step.")] = training.Recipe.batch_size,
    learning_rate: Annotated[
        float | None, Option(help="The peak rate.", show_default="the family's")
    ] = None,
    latent: Annotated[
        int | None, Option(help="The latent's width.", show_default="the family's")
    ] = None,
    beta: Annotated[
        float | None, Option(help="The regulariser's weight.", show_default="the family's")
    ] = None,
    overwrite: o.Overwrite = False,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    size: o.Size = None,
    channels: o.Channels = None,
    layout: o.Layout = None,
    limit: o.Limit = None,
    crops: o.Crops = None,
    skip_unreadable: o.Skip = False,
) -> None:
    """Train one of the paper's models, into a folder that the other commands accept.

    Example: alma train fashion-mnist --family tc-vae --out model
    """
    recipe = training.Recipe(
        family, architecture, steps, batch_size, learning_rate, latent, beta, seed
    )
    place = o.parse_device(device)
    reading = Reading(True, o.parse_size(size), layout, limit, crops, seed, skip_unreadable)
    with working("Reading") as progress:
        samples = open_samples(data, reading, progress)
        if not samples.are_pictures or len(samples) * samples.values_each > MOST_VALUES:
            raise AlmaError(
                f"Training takes grey or colour pictures, up to {MOST_VALUES:,} values in all, "
                f"not {len(samples):,} of shape {samples.shape}. Use --size, --limit or --layout."
            )
        samples = samples.with_channels(channels or samples.shape[0])
        with torch.device("meta"):  # refuses a shape that does not fit before the folder is taken
            build(family, architecture, samples.shape, latent=latent, beta=beta)
        images = torch.cat([(chunk * 255).round().byte() for chunk in samples.chunks(progress)])
    runs.claim(out, "train", {"data": samples.digest(), **asdict(recipe)}, overwrite)
    with working("Training") as progress:
        command = o.command_line(context)
        model = training.train(
            images, recipe, out, device=place, command=command, progress=progress
        )
    shown = images[evenly_spaced(len(images), 16)].to(place) / 255
    with torch.no_grad():
        decibels = quality.psnr(float((model(shown) - shown).square().mean()))
    say(f"Trained a {family} on {len(images):,} pictures, reconstructed at {decibels:.1f} dB.")
    say(f"Model: {out}")
