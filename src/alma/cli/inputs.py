"""Load the model and the data that a command's options name."""

from dataclasses import fields
from typing import Any

import torch
from typer import Context

from alma.cli import options
from alma.cli.terminal import working
from alma.data import Samples
from alma.loading.models import load
from alma.loading.samples import samples_for
from alma.model import Autoencoder
from alma.runs.job import Labels
from alma.search import Settings


def open_inputs(
    context: Context, device: torch.device, shown: bool = True
) -> tuple[Autoencoder, Samples]:
    """Commands declare their options for Typer; the shared ones are read here, by name."""
    given: dict[str, Any] = context.params
    size, hints = options.parse_size(given["size"]), options.parse_hints(given)
    reading = {
        name: given[name]
        for name in ("layout", "limit", "crops", "seed", "skip_unreadable")
        if name in given
    }
    with working("Reading", shown) as progress:
        model = load(given["model"], **hints).to(device)
        return model, samples_for(
            model, given["data"], size, given["channels"], progress, **reading
        )


def settings_of(context: Context) -> Settings:
    names = {field.name for field in fields(Settings)} & context.params.keys()
    return Settings(
        **{name: context.params[name] for name in names if context.params[name] is not None}
    )


def labels_of(context: Context) -> Labels:
    return Labels(context.params["model"], context.params["data"], options.command_line(context))
