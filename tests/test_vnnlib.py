"""`alma prove`, and its reader of VNN-LIB."""

import contextlib
import os
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import alma
from alma.proofs.vnnlib.parsing import read_property
from tests.deployed.onnx_graphs import graph, node, saved
from tests.support import shared

DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1", "Y_2"))
BOX = "(assert (and (>= X_0 -1) (<= X_0 1) (<= (* (- 2.0) X_1) 2) (>= 1 X_1))) ; a square\n"
WEIGHT = np.float32([[1, 1, -1], [1, -1, -1]])


def counterexample(output):
    found = re.findall(r"\(([XY])_\d+ (\S+?)\)", output)
    return (np.array([float(value) for kind, value in found if kind == side]) for side in "XY")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("condition", "verdict", "holds"),
    [
        ("(>= Y_0 1.9)", "sat", lambda y: y[0] >= 1.9),
        ("(>= Y_0 2.1)", "unsat", None),
        ("(and (>= Y_0 1.1) (>= Y_1 1.1))", "unsat", None),
        ("(and (>= Y_0 0.9) (>= Y_1 0.9))", "sat", lambda y: min(y[:2]) >= 0.9),
        ("(and (>= Y_0 0.1) (>= Y_2 0.1))", "unsat", None),
        ("(or (>= Y_0 3) (>= (- Y_1 Y_0) 1.5))", "sat", lambda y: y[1] - y[0] >= 1.5),
        ("(or (and (<= X_0 -0.5) (>= Y_0 0.6)) (and (>= X_0 2) (>= Y_0 0)))", "unsat", None),
    ],
)
def test_properties_of_relus_on_a_square(cli, tmp_path, condition, verdict, holds):
    """The outputs are relu(a + b), relu(a − b) and relu(−a − b)."""
    model = graph([node("MatMul", "x,w", "h"), node("Relu", "h")], [1, 2], w=WEIGHT)
    (tmp_path / "p.vnnlib").write_text(f"{DECLARED}{BOX}(assert {condition})")
    code, output, _ = cli("prove", saved(model, tmp_path), tmp_path / "p.vnnlib")
    assert (code, output.split("\n")[0]) == (0, verdict)
    if holds:
        inputs, outputs = counterexample(output)
        assert abs(inputs).max() <= 1 and holds((inputs @ WEIGHT).clip(0))
        assert outputs == pytest.approx((inputs @ WEIGHT).clip(0))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "verdict"), [("32-8-32", "sat"), ("50-10-50", "unsat")])
def test_published_properties(cli, name, verdict):
    folder = shared("deployed") / "vnnlib"
    output = cli("prove", folder / f"{name}.onnx", folder / f"{name}_e0.1.vnnlib")[1]
    assert output.split("\n")[0] == verdict


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOX + "(assert (< Y_0 1))", "the condition '<'"),
        (BOX + "(assert (not (<= Y_0 1)))", "the condition 'not'"),
        (BOX + "(assert (<= (* Y_0 Y_1) 1))", r"the term '\*'"),
        (BOX + "(assert (<= Y_9 1))", "the term 'Y_9'"),
        (BOX + "(assert (<= Y_0 X_0))", "ties Y_0 to X_0"),
        (BOX + "(assert (<= Y_0 1e999))", "not finite"),
        (BOX + "(check-sat)", "the command 'check-sat'"),
        (BOX + "(assert (<= Y_0", "not closed"),
        ("(assert (<= X_0 1))", "no bounds on both sides of X_0"),
        ("(" * 100_000, "64 brackets"),
        (BOX + "(assert (or (<= Y_0 1) (<= Y_1 1)))" * 40, "4,096 cases"),
    ],
    ids=range(11),
)
def test_anything_else_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "p.vnnlib").write_text(DECLARED + text)
    with pytest.raises(alma.AlmaError, match=message):
        read_property(tmp_path / "p.vnnlib")


WORDS = "assert and or <= >= + - * X_0 X_1 Y_0 Y_2 0 1 -1.5 1e308 1e-320 Real declare-const ; ) é"
EXPRESSIONS = st.recursive(
    st.sampled_from(WORDS.split()),
    lambda parts: st.builds(
        lambda head, rest: f"({head} {' '.join(rest)})",
        st.sampled_from([*WORDS.split()[:8], ""]),
        st.lists(parts, max_size=3),
    ),
)


@settings(max_examples=int(os.environ.get("ALMA_EXAMPLES", 100)))
@given(st.lists(EXPRESSIONS, min_size=2, max_size=2), st.binary(max_size=4), st.integers(0, 3))
def test_any_text_is_read_or_refused(tmp_path_factory, parts, junk, form):
    path = tmp_path_factory.getbasetemp() / "fuzzed.vnnlib"
    text = ["{} {}", "(assert {}) (assert {})", "(assert (<= {} {}))", "(assert (>= {} {}))"][form]
    path.write_bytes((DECLARED + BOX + text.format(*parts)).encode() + junk * (form == 0))
    with contextlib.suppress(alma.AlmaError):
        found = read_property(path)
        assert (found.inputs, found.outputs) == (2, 3)
        assert all(np.isfinite([case.low, case.high]).all() for case in found.cases)
