"""Workbooks, archives and folders of parts; unclear numbers; and the table that is written back."""

import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import alma
from alma.data.table.attacked_table import write_attacked
from alma.goals import FalseAlarm
from tests.support import table_of
from tests.test_tables import CLEAN, NAMES, VALUES, everything, opened, rows_in

pytestmark = pytest.mark.usefixtures("undrawn")

FRAME = pd.DataFrame(VALUES, columns=NAMES).assign(time=pd.date_range("2024-01-01", periods=3))


def in_parts(path):
    path.mkdir()
    for number, row in ((2, 0), (9, 1), (10, 2)):
        FRAME[row : row + 1].to_parquet(path / f"part.{number}.parquet", index=False)
    (path / "_SUCCESS").touch()


def with_a_cover_sheet(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Plant 7"]}).to_excel(book, sheet_name="Cover", index=False)
        FRAME.to_excel(book, sheet_name="Log", index=False, startrow=2, startcol=1)


def zipped_on_a_mac(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", CLEAN)
        archive.writestr("__MACOSX/._log.csv", b"\0\5\x16\7")


WRITERS = {
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "cover.xlsx": with_a_cover_sheet,
    "as text.xlsx": lambda path: FRAME.astype(str).to_excel(path, index=False),
    "a.csv.zip": lambda path: FRAME.to_csv(path, index=False),
    "mac.zip": zipped_on_a_mac,
    "a.csv.xz": lambda path: path.write_bytes(lzma.compress(CLEAN.encode())),
    "A.CSV.GZ": lambda path: FRAME.to_csv(path, index=False, compression="gzip"),
    "a.feather": FRAME.to_feather,
    "bool.parquet": FRAME.astype({"pump": bool}).to_parquet,
    "parts": in_parts,
    "by day.parquet": lambda path: FRAME.assign(day=["a", "a", "b"]).to_parquet(
        path, partition_cols=["day"]
    ),
}


@pytest.mark.parametrize("columns", [None, NAMES])
@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_numbers(tmp_path, name, columns):
    WRITERS[name](tmp_path / name)
    samples = opened(tmp_path / name, columns=columns)
    assert everything(samples).tolist() == VALUES and "time" in samples.table.label_names
    write_attacked(tmp_path / "out.csv", samples, [([1], torch.tensor([[7.5, 8, 0]]))])
    written = pd.read_csv(tmp_path / "out.csv")[NAMES].to_numpy().tolist()
    assert written == [VALUES[0], [7.5, 8, 0], VALUES[2]]


def test_one_of_two_worksheets_must_be_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        FRAME[:1].to_excel(book, sheet_name="May", index=False)
        FRAME[1:].to_excel(book, sheet_name="June", index=False)
    with pytest.raises(alma.AlmaError, match=r"May, June.*a\.xlsx:May"):
        opened(tmp_path / "a.xlsx")
    assert everything(opened(f"{tmp_path}/a.xlsx:June")).tolist() == VALUES[1:]


def test_a_bool_column_is_an_input_and_no_id_takes_its_place():
    frame = pd.DataFrame({"id": [1, 2], "level": [0.5, 2], "open": [True, False]})
    assert everything(opened(frame)).tolist() == [[1, 0.5, 1], [2, 2, 0]]
    with pytest.raises(alma.AlmaError, match=r"id, level, open.*--columns"):
        alma.attack(nn.Linear(2, 2), frame, 0.1)


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_number_that_may_be_a_thousand_times_larger_is_asked_about(tmp_path, separator):
    path = tmp_path / "a.csv"
    path.write_text("count;pump\n987;0\n1.234;1\n2.345;1\n".replace(";", separator))
    with pytest.raises(alma.AlmaError, match=r"1\.234 is ambiguous.*1234.*--decimal ','"):
        opened(path)
    assert everything(opened(path, decimal=","))[:, 0].tolist() == [987, 1234, 2345]
    assert everything(opened(path, decimal="."))[1, 0] == pytest.approx(1.234)


@pytest.mark.slow
@pytest.mark.parametrize(("last", "first"), [("2,5", 1234), ("2.5", 1.234), ("1.000.000", 1234)])
def test_a_late_row_settles_the_decimal_mark_of_early_ones(tmp_path, last, first):
    (tmp_path / "a.csv").write_text("a;b\n" + "1.234;7\n" * 70_000 + f"{last};7\n")
    assert opened(tmp_path / "a.csv").take([0])[0, 0] == pytest.approx(first)


@pytest.mark.parametrize("header", ["a;b", "level, m;flow, l/s", "BMI;PAR1"])
def test_decimal_commas_are_not_taken_for_separators(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\n1,5;2,5\n3,5;4,5\n")
    assert everything(opened(tmp_path / "a.csv")).tolist() == [[1.5, 2.5], [3.5, 4.5]]


def test_an_accent_after_many_plain_rows_is_read(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        ("site,a\n" + "north,1\n" * 30_000 + "Köln,2\n").encode("cp1252")
    )
    assert opened(tmp_path / "a.csv").table.labels([30_000]) == [["Köln"]]


@given(
    st.lists(
        st.lists(st.integers(-(10**8), 10**8), min_size=3, max_size=3), min_size=1, max_size=6
    ),
    st.sampled_from([",", ";", "\t", "|"]),
    st.sampled_from([(".", ""), (".", ","), (",", ""), (",", "."), (",", "\xa0")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.integers(0, 4),
)
def test_a_table_is_read_rightly_or_asked_about(
    tmp_path_factory, rows, separator, marks, code, digits
):
    path, values = tmp_path_factory.mktemp("t") / "a.csv", np.array(rows) / 10**digits
    spelling = str.maketrans({".": marks[0], ",": marks[1]})
    frame = pd.DataFrame(values, columns=["Höhe", "b", "c"])
    frame = frame.map(lambda value: f"{value:,.{digits}f}".translate(spelling))
    frame.to_csv(path, sep=separator, encoding=code, index=False)
    assert np.array_equal(opened(path, decimal=marks[0]).table.spool.values(slice(None)), values)
    try:
        table = opened(path).table
    except alma.AlmaError as error:
        assert "--decimal" in str(error)
    else:
        # Between commas 1.234 is a decimal, and so is 1,234 between semicolons.
        against_custom = separator + marks[1] in (",.", ";,")
        assert against_custom or np.array_equal(table.spool.values(slice(None)), values)
        assert table.names[0] == "Höhe"


def test_a_german_table_comes_back_in_its_own_form(tmp_path):
    labels = ["-5%", "-1,234.50", "-", "=1+1", "-A1", "Köln"]
    lines = ["Ort;Höhe;Pumpe", *(f"{label};1.200,5;OFF" for label in labels)]
    (tmp_path / "a.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    columns = pd.DataFrame({"column": ["Höhe", "Pumpe"], "increment": [0, 1], "low": 0})
    samples = opened(tmp_path / "a.csv", columns=columns.assign(high=[9999, 1]))
    write_attacked(tmp_path / "out.csv", samples, [([0], torch.tensor([[2.25, 1]]))])
    lines[1], lines[4], lines[5] = "-5%;2,25;ON", "'" + lines[4], "'" + lines[5]
    assert (tmp_path / "out.csv").read_bytes().decode("cp1252").splitlines() == lines


def test_a_switch_that_may_take_any_value_is_written_in_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("a,pump\n1,ON\n2,OFF\n")
    samples = opened(tmp_path / "a.csv")
    write_attacked(tmp_path / "out.csv", samples, [([1], torch.tensor([[2, 0.25]]))])
    assert rows_in(tmp_path / "out.csv")[1:] == [["1", "1"], ["2", "0.25"]]


def test_the_listing_keeps_numbers_and_dashes_and_defuses_formulas(tmp_path):
    frame = pd.DataFrame({"note": ["-5%", "-", "=1+1", "-2+3"], "a": 1.0, "b": [1.0, 2, 3, 4]})
    alma.audit(nn.Linear(2, 2), frame, 0.1, columns=["a", "b"], steps=2, out=tmp_path)
    assert [row["note"] for row in table_of(tmp_path)] == ["-5%", "-", "'=1+1", "'-2+3"]


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "std"), [(0.3, 4e-17), (1.0, 4e-17), (1.7e9, 1e-6)])
def test_a_column_that_hardly_varies_is_scored_as_the_file_holds_it(tmp_path, mean, std):
    frame = pd.DataFrame({"a": np.linspace(0, 0.9, 40), "b": mean})
    columns = pd.DataFrame({"column": ["a", "b"], "mean": [0, mean], "std": [1, std]})
    silent = nn.Linear(2, 2, bias=False)
    nn.init.zeros_(silent.weight)
    audit = alma.audit(silent, frame, 0.5, goal=FalseAlarm(0.5), columns=columns, out=tmp_path)
    back = pd.read_csv(tmp_path / "tables/00/attacked.csv", float_precision="round_trip")
    scaled = (back - [0, mean]) / [1, std]
    errors = (scaled**2).mean(axis=1)
    assert (abs(scaled["b"]) <= 0.5).all()
    assert audit.results[0].succeeded == (errors > 0.5).sum() > 0
    assert [float(row["score"]) for row in table_of(tmp_path)] == pytest.approx(errors, rel=1e-5)


@pytest.mark.parametrize(
    ("content", "names", "first"),
    [
        (",flow,level\nmonday,7,3.5\ntuesday,8,4\n", ("flow", "level"), [7, 3.5]),
        (",p1,p2\nt0,ON,OFF\nt1,OFF,ON\nt2,ON,ON\n", ("p1", "p2"), [1, 0]),
        (",0,1,2\n0,5,6,7\n1,8,9,3\n", ("0", "1", "2"), [5, 6, 7]),
        ("Device:,X1\nSerial:,12345\ntime,flow\n8:00,2.5\n8:15,3\n8:30,4\n", ("flow",), [2.5]),
        ("Export, 3 June\na, m;b, s\n63,5;27,25\n42,5;39,5\n", ("a, m", "b, s"), [63.5, 27.25]),
        ("a,b,time;zone\n" + "1.5,2,u;v\n" * 50, ("a", "b"), [1.5, 2]),
    ],
)
def test_the_header_and_the_separator_are_found(tmp_path, content, names, first):
    (tmp_path / "a.csv").write_text(content)
    samples = opened(tmp_path / "a.csv")
    assert samples.table.names == names and samples.take([0]).tolist() == [first]


def test_a_first_row_with_a_gap_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text(",flow,level\nmonday,NA,3.5\n" + "tuesday,8,4\n" * 3)
    with pytest.raises(alma.AlmaError, match=r"row 1 .*'flow'.*'NA'"):
        opened(tmp_path / "a.csv")


@pytest.mark.parametrize("writer", ["to_excel", "to_parquet"])
def test_an_unclear_number_that_is_stored_as_text_is_asked_about(tmp_path, writer):
    path = tmp_path / {"to_excel": "a.xlsx", "to_parquet": "a.parquet"}[writer]
    getattr(pd.DataFrame({"count": ["987", "1.234", "2.345"]}), writer)(path, index=False)
    with pytest.raises(alma.AlmaError, match="ambiguous"):
        opened(path)


def test_a_square_window_of_faults_is_asked_about():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=NAMES)
    with pytest.raises(alma.AlmaError, match="--layout ntc or --layout nct"):
        alma.attack(nn.Conv1d(3, 3, 1), frame, 0.1, columns=NAMES, window=3, stride=3)
