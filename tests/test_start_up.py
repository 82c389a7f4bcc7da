"""What starting costs, and how a command ends when it is interrupted."""

import ast
import inspect
import subprocess
import sys

import pytest

import alma
from alma.cli import COMMANDS


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("flag", "expected"), [("--help", COMMANDS), ("--version", [f"alma {alma.__version__}"])]
)
def test_help_and_version_need_no_torch(flag, expected):
    code = "import sys; sys.modules.update(torch=None, numpy=None); import alma.cli; alma.cli.run()"
    done = python(code, flag)
    assert done.returncode == 0 and all(word in done.stdout for word in expected)


def test_type_checkers_and_programs_see_the_same_names():
    imports = [n for n in ast.walk(ast.parse(inspect.getsource(alma))) if hasattr(n, "module")]
    declared, starred = {}, {}
    for statement in imports:
        exec(ast.unparse(statement), declared)
    exec("from alma import *", starred)
    assert {name: declared[name] for name in alma.__all__} == {
        name: value for name, value in starred.items() if name != "__builtins__"
    }
    assert {*alma.__all__, "__version__"} <= set(dir(alma))
    assert not hasattr(alma, "atack")


FAILS_AFTER_INTERRUPT = """
import signal
def make():
    try:
        {interrupt}
    except KeyboardInterrupt:
        {handler}
    raise ValueError("no chain leads to the interrupt")
"""


@pytest.mark.parametrize(
    "handler", ["raise", "raise OSError from None", "raise BaseExceptionGroup('', [OSError()])"]
)
def test_an_error_that_follows_an_interrupt_exits_130(cli, photos, tmp_path, handler):
    source = FAILS_AFTER_INTERRUPT.format(interrupt="raise KeyboardInterrupt", handler=handler)
    (tmp_path / "model.py").write_text(source)
    code, _, errors = cli("conditioning", f"{tmp_path}/model.py:make", photos)
    assert code == 130 and "Error" not in errors


@pytest.mark.slow
def test_an_interrupt_that_a_library_drops_still_exits_130(photos, tmp_path):
    interrupt = "signal.raise_signal(signal.SIGINT)"
    source = FAILS_AFTER_INTERRUPT.format(interrupt=interrupt, handler="pass")
    (tmp_path / "model.py").write_text(source)
    code = "import signal, alma.cli; signal.signal(2, signal.default_int_handler); alma.cli.run()"
    done = python(code, "conditioning", f"{tmp_path}/model.py:make", photos)
    assert done.returncode == 130 and "Error" not in done.stderr
