"""The `alma` command. Only the command that is asked for gets imported, and torch with it."""

import errno
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from alma import __version__
from alma.cli.encoding import spell_out_what_cannot_be_encoded
from alma.errors import AlmaError, first_line, is_out_of_memory

COMMANDS = {
    "demo": ("audit_commands", "Audit a bundled model. Needs no network."),
    "audit": ("audit_commands", "Attack a model, check the verdict, and write a report."),
    "attack": ("audit_commands", "Audit, and also write the attacked pictures."),
    "replay": ("replay_command", "Score one run's changes on another model."),
    "prove": ("prove_command", "Settle a VNN-LIB property of an ONNX file."),
    "compare": ("compare_command", "Compare the paper's objectives and distances."),
    "conditioning": ("inspect_commands", "List each layer's condition number."),
    "defend": ("defend_command", "Toughen a model, and test it against a fresh attack."),
    "train": ("train_command", "Train one of the paper's models."),
    "report": ("inspect_commands", "Build a run's report again, or rank several runs."),
}
"""For each command: its module in this package, and its line in `alma --help`."""
INTERRUPTED = 128 + signal.SIGINT
_signals: list[int] = []
"""The interrupts so far. C extensions may drop one from the chain of the error that it causes."""


class Invocation(NamedTuple):
    words: list[str]
    begun: float
    """By `time.monotonic`. A time that the user gives covers loading the model too."""


def app_with(loaded: Collection[str]) -> typer.Typer:
    """Return an application that can run the `loaded` commands, and only list the others."""
    app = typer.Typer(
        help="Audit autoencoders: how badly can a small change of the input damage the output?",
        epilog="Example: alma audit model.py:make_model photos/ --eps 8/255 --out run",
        callback=_common,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    for name, (home, line) in COMMANDS.items():
        function, text = _command(name, home) if name in loaded else (lambda: None, None)
        app.command(name, help=text, short_help=line)(function)
    return app


def _command(name: str, home: str) -> tuple[Callable[..., None], str | None]:
    from alma.cli.options import with_flags

    module = import_module(f"alma.cli.{home}")
    if name == "attack":
        return with_flags(module.audit), module.ATTACK_HELP
    return with_flags(getattr(module, name)), None


def _show_version(asked: bool) -> None:
    if asked:
        print(f"alma {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Show the version and exit.", callback=_show_version)


def _common(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def main(argv: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    invocation = Invocation(list(argv), time.monotonic())
    spell_out_what_cannot_be_encoded()
    try:
        named = [word for word in argv if not word.startswith("-")][:1]
        app_with(named)(list(argv), prog_name="alma", obj=invocation)
    except SystemExit as finished:
        return int(finished.code or 0)
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        return INTERRUPTED if _signals or _follows_interrupt(error) else _reported(error)
    return 0


def _follows_interrupt(error: BaseException) -> bool:
    """Ctrl-C in the middle of a clean-up, or of a library's code, can end as any other error."""
    chain = [error]
    for link in chain:
        earlier = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for cause in (link.__cause__, link.__context__, *earlier):
            if cause is not None and all(cause is not seen for seen in chain):
                chain.append(cause)
    return any(isinstance(link, KeyboardInterrupt) for link in chain)


def _reported(error: BaseException) -> int:
    from alma.cli.terminal import Exit, complain

    if isinstance(error, AlmaError):
        complain(str(error))
        return Exit.MISTAKE
    if os.environ.get("ALMA_TRACEBACK"):
        raise error
    complain(_explained(error))
    return Exit.FAILURE


def _explained(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "The disk is full. Free some space, and the same command will continue."
    if isinstance(error, OSError) and error.filename:
        return f"{Path(error.filename)} cannot be used: {error.strerror}. Check the path."
    if is_out_of_memory(error):
        return "The device ran out of memory. Give a smaller --batch-size or --size."
    return f"The run failed ({first_line(error)}). Set ALMA_TRACEBACK=1 to see where."


def run() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    sys.exit(main(sys.argv[1:]))


def _interrupt(number: int, frame: object) -> None:
    _signals.append(number)
    raise KeyboardInterrupt
