"""The options that only commands have, and how every option becomes a flag."""

import inspect
import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, get_args

import torch
from typer import Argument, Context, Option

from alma.auditing.call import FLAGS, Call
from alma.auditing.gate import Gate
from alma.data import DataOptions
from alma.errors import AlmaError
from alma.loading.named_goals import Question
from alma.loading.transfer import Transfer
from alma.option_groups import takes
from alma.problem.threats.threat import Threat
from alma.proofs.proof_options import Proving
from alma.search.settings import Settings

Model = Annotated[
    str,
    Argument(
        help="file.py:factory, package.module:factory, a folder from `alma train` or "
        "`alma defend`, an ONNX, Keras or TFLite file, a published checkpoint, or a "
        "Hugging Face name or folder."
    ),
]
Data = Annotated[
    str, Argument(help="A picture, a folder of pictures or sounds, a table, or an array file.")
]
Out = Annotated[Path, "The folder to write. The same command continues an unfinished one."]
Eps = Annotated[
    list[str] | None,
    Option(help="The budget: 8/255, 0.03, or a list such as 2/255,8/255.", show_default="8/255"),
]


@dataclass(frozen=True)
class Running:
    device: Annotated[str, "cpu, cuda, cuda:1, or auto for the best one present."] = "auto"
    overwrite: Annotated[bool, "Replace a different run in --out."] = False
    json: Annotated[bool, "Print the summary as JSON, and nothing else."] = False


@dataclass(frozen=True)
class Loading:
    """The keywords of `alma.load`, as text."""

    weights: Annotated[Path | None, "A checkpoint for the factory's model."] = None
    base: Annotated[str | None, "For a defence: its base model."] = None
    run_code: Annotated[bool | None, "Let a defence's folder have the file it names run."] = None
    value_range: Annotated[str | None, "The model's range: 0,1, or none for raw numbers."] = None
    mean: Annotated[str | None, "The model's normalisation, such as 0.485,0.456,0.406."] = None
    std: Annotated[str | None, "The model's normalisation, such as 0.229,0.224,0.225."] = None
    latent: Annotated[list[str] | None, "The submodule whose output is the latent."] = None
    output: Annotated[str | None, "The reconstruction's index or key in what is returned."] = None
    forecast: Annotated[bool | None, "The model predicts the row after each --window."] = None
    option: Annotated[list[str] | None, "A model family's option, such as sample=true."] = None


_PANELS = {
    Loading: "Model",
    DataOptions: "Data",
    Question: "Attack",
    Threat: "Attack",
    Settings: "Attack",
    Transfer: "Attack",
    Proving: "Proof",
    Gate: "Gate",
}


def on_model_and_data(command: Callable[..., None]) -> Callable[..., None]:
    return takes(Running)(takes(DataOptions)(takes(Loading)(command)))


def with_flags(command: Any) -> Any:
    """Restate each `Annotated[type, help]` for Typer. Lists and sizes arrive as text."""
    panels = {f.type: panel for group, panel in _PANELS.items() for f in fields(group)}
    signature, parameters = inspect.signature(command), []
    for parameter in signature.parameters.values():
        kind, text = get_args(parameter.annotation)[:2] or (None, None)
        default = parameter.default
        if isinstance(text, str):
            own = FLAGS.get(parameter.name)
            names = [f"--{own or parameter.name.replace('_', '-')}"] * bool(own or default is False)
            flag = Option(*names, help=text, rich_help_panel=panels.get(parameter.annotation))
            if isinstance(default, tuple) or kind is Any:
                kind, default = str | None, default and ",".join(default)
            parameter = parameter.replace(annotation=Annotated[kind, flag], default=default)
        parameters.append(parameter)
    command.__signature__ = signature.replace(parameters=parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = inspect.getdoc(inspect.unwrap(command))
    return command


def command_line(context: Context) -> str:
    return shlex.join(["alma", *context.obj.words])


def call_of(context: Context) -> Call:
    """Return the options that the user typed, as the command has parsed them."""
    given, arguments = context.params, ("run", "model", "data")
    options = {}
    for name, value in given.items():
        source = context.get_parameter_source(name)
        if name not in arguments and source is not None and source.name == "COMMANDLINE":
            options[name] = str(value) if isinstance(value, Path) else value
            if isinstance(value, tuple):
                options[name] = list(value)
    typed = tuple(str(given[name]) for name in arguments if given.get(name) is not None)
    return Call(str(context.info_name), typed).given(**options)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def parse_device(text: str, shards: bool = False) -> torch.device:
    """Return this process's device. Only a command that `shards` may have other workers."""
    if not shards and os.environ.get("WORLD_SIZE", "1") != "1":
        raise AlmaError(
            "Only audit, attack and defend share their work. Run this command without torchrun."
        )
    if text == "auto":
        text = best_device()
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
    hints = {name: given[name] for name in ("weights", "base", "latent", "forecast") if given[name]}
    hints["run_code"] = bool(given["run_code"])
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
