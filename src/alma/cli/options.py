"""The options that several commands share, and how their text is read."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Context, Option

from alma.errors import AlmaError


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **more)


Model = Annotated[
    str,
    Argument(
        help="file.py:factory, package.module:factory, a folder from `alma train` or "
        "`alma defend`, a published checkpoint, or a Hugging Face name or folder."
    ),
]
Data = Annotated[
    str, Argument(help="A picture, a folder of pictures, or an .npy, .npz or IDX file.")
]
Out = Annotated[
    Path, Option(help="The folder to write. The same command continues an unfinished one.")
]
Eps = Annotated[
    list[str] | None,
    Option(help="The budget: 8/255, 0.03, or a list such as 2/255,8/255.", show_default="8/255"),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a different run in --out.")]
Seed = Annotated[int, Option(help="Decides every random choice.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, or auto for the best one present.")]
BatchSize = Annotated[int | None, Option(help="Inputs at a time.", show_default="by their size")]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON, and nothing else.")]

Weights = Annotated[Path | None, _option("Model", "A checkpoint for the factory's model.")]
Base = Annotated[str | None, _option("Model", "For a defence: its base model, if that has moved.")]
ValueRange = Annotated[
    str | None,
    _option(
        "Model",
        "What the model reads and writes, such as -1,1; none for raw numbers.",
        show_default="0,1",
    ),
]
Mean = Annotated[
    str | None, _option("Model", "The model's normalisation, such as 0.485,0.456,0.406.")
]
Std = Annotated[
    str | None, _option("Model", "The model's normalisation, such as 0.229,0.224,0.225.")
]
Latent = Annotated[list[str] | None, _option("Model", "The submodule whose output is the latent.")]
Output = Annotated[
    str | None, _option("Model", "The reconstruction's index or key in what the model returns.")
]
ModelOption = Annotated[
    list[str] | None,
    _option("Model", "An option of the model's family, such as sample=true.", "--option"),
]

Size = Annotated[str | None, _option("Data", "Centre-crop and resize to 64, or to WIDTHxHEIGHT.")]
Channels = Annotated[
    int | None, _option("Data", "1 for grey, 3 for colour.", show_default="the model's")
]
Layout = Annotated[
    str | None, _option("Data", "An array's axes: nchw, nhwc, nhw, chw, hwc, hw or raw.")
]
Limit = Annotated[int | None, _option("Data", "Use only the first so many inputs.")]
Crops = Annotated[int | None, _option("Data", "Use so many random squares of the pictures in all.")]
Skip = Annotated[
    bool, _option("Data", "Leave out broken pictures, and list them.", "--skip-unreadable")
]

Norm = Annotated[str, _option("Attack", "linf or l2.")]
Effort = Annotated[str, _option("Attack", "quick, standard or thorough: 40, 400 or 1,600 steps.")]
Steps = Annotated[int | None, _option("Attack", "The whole budget of steps, in place of --effort.")]
Objective = Annotated[str, _option("Attack", "auto, latent, output, lma or alma.")]
Distance = Annotated[str, _option("Attack", "l2, wasserstein, skl or cosine.")]
Optimizer = Annotated[str, _option("Attack", "sign, adam, momentum or lbfgs.")]
Universal = Annotated[
    bool,
    _option(
        "Attack",
        "Fit one perturbation to half the inputs, and score it on the rest.",
        "--universal",
    ),
]
Repairs = Annotated[bool, _option("Attack", "Put surrogate derivatives where the gradient dies.")]
EncoderOnly = Annotated[
    bool, _option("Attack", "Search through the encoder alone.", "--encoder-only")
]
Weighting = Annotated[
    str, _option("Attack", "ALMA's layer weights: kappa (Eq. 12), uniform or random.")
]
Precision = Annotated[
    str, _option("Attack", "auto lets long searches use bfloat16; float32 does not.")
]
Estimator = Annotated[
    str, _option("Conditioning", "Measure κ from each layer's weight or jacobian.")
]
KappaCap = Annotated[float | None, _option("Conditioning", "The largest κ that Eq. 12 counts.")]


def command_line(context: Context) -> str:
    return shlex.join(["alma", *(context.obj or ())])


def parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})(?:[x×](\d{1,9}))?", text.strip().lower())
    if match is None:
        raise AlmaError(
            f"--size is {text!r}. Give a side such as 64, or WIDTHxHEIGHT such as 96x64."
        )
    return int(match[2] or match[1]), int(match[1])


def parse_device(text: str, shards: bool = False) -> torch.device:
    """Return this process's device. Only a command that `shards` may have other workers."""
    if not shards and os.environ.get("WORLD_SIZE", "1") != "1":
        raise AlmaError(
            "Only audit and attack share their work. Run this command without torchrun."
        )
    if text == "auto":
        text = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if text == "cuda" else text)
        # Budgets are enforced in float64, which Apple's GPUs lack.
        torch.ones(1, device=device, dtype=torch.float64).item()
    except (RuntimeError, AssertionError, ImportError, TypeError):
        raise AlmaError(
            f"The device {text!r} is absent, or lacks float64. Use --device auto or cpu."
        ) from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def parse_hints(given: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `alma.load` that the options ask for."""
    hints: dict[str, Any] = {
        name: given[name] for name in ("weights", "base", "latent") if given.get(name)
    }
    for name in ("value_range", "mean", "std"):
        if given.get(name) is not None:
            hints[name] = _numbers(name, given[name])
    if output := given.get("output"):
        hints["output"] = int(output) if re.fullmatch(r"-?\d+", output) else output
    for pair in given.get("option") or ():
        name, _, value = pair.partition("=")
        try:
            hints[name.replace("-", "_")] = json.loads(value.lower())
        except ValueError:
            raise AlmaError(
                f"--option is {pair!r}. Write it as sample=true or render_steps=10."
            ) from None
    return hints


def _numbers(name: str, text: str) -> tuple[float, ...] | None:
    if text.strip().lower() == "none":
        return None
    try:
        return tuple(float(part) for part in text.strip("()[] ").split(","))
    except ValueError:
        flag = "--" + name.replace("_", "-")
        raise AlmaError(f"{flag} is {text!r}. Give numbers with commas between them.") from None
