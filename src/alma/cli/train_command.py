"""`alma train`."""

from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Context

from alma.cli import options as o
from alma.cli.terminal import say, show_losses, working
from alma.data import DataOptions, open_samples
from alma.data.data_options import parse_size
from alma.data.image import similarity
from alma.errors import AlmaError
from alma.option_groups import pick, takes
from alma.paper.zoo import zoo_training
from alma.rows import evenly_spaced
from alma.search.settings import Settings

Pictures = Annotated[str, Argument(help="A folder, an array or IDX file, or fashion-mnist.")]
MOST_VALUES = 2**31
"""Training keeps its pictures in memory, at one byte a value."""


@takes(o.Running, "device", "overwrite")
@takes(DataOptions)
@takes(Settings, "seed")
@takes(zoo_training.Recipe)
def train(context: Context, data: Pictures, out: o.Out = Path("model"), **options: Any) -> None:
    """Train one of the paper's models, into a folder that the other commands accept.

    Example: alma train fashion-mnist --family tc-vae --out model
    """
    recipe, place = pick(zoo_training.Recipe, options), o.parse_device(options["device"])
    reading = pick(DataOptions, options, size=parse_size(options["size"]))
    with working("Reading") as progress:
        samples = open_samples(data, reading, progress)
        if not samples.are_pictures or len(samples) * samples.values_each > MOST_VALUES:
            raise AlmaError(
                f"Training takes grey or colour pictures, up to {MOST_VALUES:,} values in all, "
                f"not {len(samples):,} of shape {samples.shape}. Use --size, --limit or --layout."
            )
        if samples.mixed:
            raise AlmaError("Training takes pictures of one size. Give it, as in --size 64.")
        samples = samples.with_channels(reading.channels or samples.shape[0])
        with torch.device("meta"):  # refuses a shape that does not fit before the folder is taken
            recipe.build(samples.shape)
        images = torch.cat([(chunk * 255).round().byte() for chunk in samples.chunks(progress)])
    show_losses(samples.notes)
    run: Any = {"digest": samples.digest(), "inputs": samples.files, "device": place}
    run |= {"command": o.command_line(context), "overwrite": options["overwrite"]}
    with working("Training") as progress:
        model = zoo_training.train(images, recipe, out, progress=progress, **run)
    shown = images[evenly_spaced(len(images), 16)].to(place) / 255
    with torch.no_grad():
        decibels = similarity.psnr(float((model(shown) - shown).square().mean()))
    say(f"Trained a {model.family} on {len(images):,} pictures, at {decibels:.1f} dB.")
    say(f"Model: {out}")
