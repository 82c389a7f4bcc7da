"""The `alma` command."""

import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import typer

from alma.cli import auditing, comparing, defending, inspecting, training
from alma.cli.options import with_flags
from alma.cli.terminal import Exit, complain
from alma.errors import AlmaError, first_line, is_out_of_memory

app = typer.Typer(
    help="Audit autoencoders: how badly can a small change of the input damage the output?",
    epilog="Example: alma audit model.py:make_model photos/ --eps 8/255 --out run",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    *(auditing.demo, auditing.audit, comparing.compare, inspecting.conditioning),
    *(defending.defend, training.train, inspecting.report),
):
    app.command()(with_flags(command))
app.command("attack", help=auditing.ATTACK_HELP)(auditing.audit)


def main(argv: Sequence[str]) -> int:
    """Run one command, and return its exit code."""
    try:
        app(list(argv), prog_name="alma", obj=list(argv))
    except SystemExit as finished:
        return int(finished.code or 0)
    except AlmaError as error:
        complain(str(error))
        return Exit.MISTAKE
    except Exception as error:
        if os.environ.get("ALMA_TRACEBACK"):
            raise
        complain(_explained(error))
        return Exit.FAILURE
    return Exit.OK


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "The disk is full. Free some space, and the same command will continue."
    if isinstance(error, OSError) and error.filename:
        return f"{Path(error.filename)} cannot be used: {error.strerror}. Check the path."
    if is_out_of_memory(error):
        return "The device ran out of memory. Give a smaller --batch-size or --size."
    return f"The run failed ({first_line(error)}). Set ALMA_TRACEBACK=1 to see where."


def run() -> None:
    sys.exit(main(sys.argv[1:]))
