"""Tables as people save them, and the attacked table that goes back to them."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import alma
from alma.data import DataOptions, open_samples
from alma.data.table import sheets
from alma.data.table.attacked_table import write_attacked
from alma.loading.fit_data import samples_for
from tests.support import notes_of

CLEAN = "time,level,flow,pump\n08:00,1.5,-20.25,0\n08:15,2.75,1200.5,1\n08:30,0.125,3,1\n"
VALUES = [[1.5, -20.25, 0], [2.75, 1200.5, 1], [0.125, 3, 1]]
NAMES = ["level", "flow", "pump"]
COLUMNS = "column,mean,std,low,high,increment,tolerance\npump,.5,.25,0,1,1,\nlevel,1,2,,5,,0.5\n"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sheets, "CELLS_A_BLOCK", 12)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def opened(source, **options):
    return open_samples(source, DataOptions(**options))


def everything(samples):
    return samples.take(range(len(samples)))


def rows_in(path, separator=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=separator))


def counting(rows):
    return "id,a,b\n" + "".join(f"r{row},{row},{-row}\n" for row in range(rows))


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": "".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(",")) + "\n"
        for line in CLEAN.split()
    ),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Plant 7, week 12\n\n" + CLEAN,
    "title from a spreadsheet": "Readings,,,\nYear,2024,,\n,,,\n" + CLEAN + ",,,\n",
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank lines": CLEAN.replace("\n", "\n\n"),
    "padding": CLEAN.replace(",", " , "),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "other spellings": CLEAN.replace("-", "−").replace("1200.5", "+1.2005E3"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands spaces": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1\xa0200"),
    "thousands apostrophes": CLEAN.replace(",", ";").replace("1200", "1'200"),
    "brackets": CLEAN.replace("-20.25", "(20.25)"),
    "trailing minus": CLEAN.replace("-20.25", "20.25-"),
    "on and off": CLEAN.replace(",0\n", ",OFF\n").replace(",1\n", ",ON\n"),
    "true and false": CLEAN.replace(",0\n", ",False\n").replace(",1\n", ",True\n"),
    "cp1252": CLEAN.replace("08:15", "Köln – 8 °C").encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "big-endian UTF-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
}


@pytest.mark.parametrize("columns", [None, NAMES])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_numbers(saved, tmp_path, form, columns):
    samples = opened(saved(FORMS[form]), columns=columns)
    assert everything(samples).tolist() == VALUES and not samples.bounded
    assert samples.table.names == tuple(NAMES) and samples.table.label_names == ("time",)
    write_attacked(tmp_path / "out.csv", samples, [])
    assert everything(opened(tmp_path / "out.csv", columns=columns)).tolist() == VALUES


def test_parquet_frames_and_packed_files_read_as_the_csv(saved, tmp_path):
    frame = pd.read_csv(saved(CLEAN)).astype({"level": "float32", "pump": "Int64"})
    frame.index = [7, 5, 9]
    frame.to_parquet(tmp_path / "a.parquet"), frame.to_csv(tmp_path / "indexed.csv")
    packed = saved(gzip.compress(CLEAN.encode()), "a.csv.gz")
    for source in (frame, tmp_path / "a.parquet", tmp_path / "indexed.csv", packed):
        samples = opened(source)
        assert everything(samples).tolist() == VALUES and "08:15" in samples.table.labels([1])[0]
    switches = frame.astype({"pump": bool}).assign(more=[[1], "a", None])
    assert everything(opened(switches, columns=NAMES)).tolist() == VALUES
    pd.DataFrame(VALUES).to_csv(tmp_path / "numbered.csv", index=False)
    assert everything(opened(tmp_path / "numbered.csv")).tolist() == VALUES


def test_columns_order_scale_and_limit_the_inputs(saved):
    path = saved(COLUMNS, "columns.csv")
    for columns in (path, pd.read_csv(path), pd.read_csv(path, index_col="column")):
        samples = opened(saved(CLEAN.replace("level", " Level")), columns=columns)
        assert everything(samples).tolist() == [[-2, 0.25], [2, 0.875], [2, -0.4375]]
        low, high = samples.limits["bounds"]
        assert low.tolist() == [-2, -torch.inf] and high.tolist() == [2, 2]
        assert samples.limits["increment"].tolist() == [4, 0]
        assert samples.limits["tolerance"].tolist() == [1, 0.5]
    part = samples.subset([2, 0])
    assert part.table.labels([0, 1]) == [["08:30", "3"], ["08:00", "-20.25"]]
    assert part.name(0) == "row 3" and opened(saved(CLEAN), columns=NAMES).limits == {}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("2.75", ""), r"row 2 \(line 3\), column 'level', is empty"),
        ("Title\n\n" + CLEAN.replace("2.75", "off"), r"row 2 \(line 5\), column 'level'.*'off'"),
        (CLEAN.replace("2.75", "NaN"), "row 2.*not a number"),
        (CLEAN.replace("2.75", "1e60"), "row 2.*too large"),
        (CLEAN.replace("2.75", "2,75"), "row 2.*5 cells"),
        (CLEAN.replace("2.75,", ""), "row 2.*3 cells"),
        (CLEAN.replace("1200.5", '"1200,5"'), "row 2.*'flow'.*decimal point"),
        (FORMS["decimal commas"].replace("1200,5", "1200.5"), "row 2.*'flow'.*decimal comma"),
    ],
)
def test_a_bad_cell_is_named_or_its_row_skipped(saved, tmp_path, content, message):
    with pytest.raises(alma.AlmaError, match=message + ".*--skip-unreadable"):
        opened(saved(content))
    samples = opened(saved(content), skip_unreadable=True)
    assert everything(samples).tolist() == VALUES[::2]
    assert any("rows were left out: 1." in note for note in notes_of(samples))
    assert len(opened(saved(content), limit=1)) == 1
    write_attacked(tmp_path / "out.csv", samples, [([1], torch.ones(1, 3))])
    written = rows_in(tmp_path / "out.csv", samples.table.separator)
    assert written[2][0] == "08:15" and written[3] == ["08:30", "1", "1", "1"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN, {"columns": ["level", "heat"]}, "no column heat.*time, level"),
        (CLEAN, {"columns": ["flow", "flow"]}, "'flow' twice"),
        (CLEAN.replace("pump", "flow"), {}, "'flow' twice"),
        (CLEAN.partition("\n")[2], {}, "no header"),
        (CLEAN.partition("\n")[0], {}, "no rows"),
        ("", {}, "no rows"),
        (CLEAN.replace(",", " "), {}, "no column of plain numbers"),
        (CLEAN.replace("08:15", '"08:15'), {}, "line 3.*quotation"),
        (CLEAN, {"window": 4, "stride": 4}, "smaller --window"),
        (CLEAN, {"size": 8}, "--size"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(saved, content, options, message):
    with pytest.raises(alma.AlmaError, match=message):
        opened(saved(content), **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("std", "stdev", "stdev"),
        ("column", "name", "give it column"),
        (".25", "0", "'pump' has a std of 0.*your own scaler divides"),
        (",0,1,1", ",2,1,1", "'pump' needs a low"),
        (",5,", ",five,", "high of 'level'"),
    ],
)
def test_a_mistake_in_the_columns_file_is_refused(saved, old, new, message):
    with pytest.raises(alma.AlmaError, match=message):
        opened(saved(CLEAN), columns=saved(COLUMNS.replace(old, new), "columns.csv"))


def test_windows_are_consecutive_rows_and_never_span_a_gap(saved):
    samples = opened(
        saved(counting(12).replace("r4,4", "r4,")), window=3, stride=3, skip_unreadable=True
    )
    assert everything(samples)[..., 0].tolist() == [[0, 1, 2], [5, 6, 7], [8, 9, 10]]
    assert samples.table.labels([2, 0]) == [["r8"], ["r0"]] and samples.name(1) == "rows 6-8"
    assert "no window of 3 were left out: 2." in notes_of(samples)[-1]


def test_the_model_decides_which_way_round_a_window_is(saved):
    path, columns = saved(counting(12)), saved("column,increment\na,1\nb,\n", "columns.csv")

    def fitted(module, **options):
        return samples_for(alma.Autoencoder(module), path, DataOptions(columns=columns, **options))

    by_time, by_column = (
        fitted(nn.Linear(2, 2), window=3, stride=3),
        fitted(nn.Conv1d(2, 2, 1), window=3, stride=3),
    )
    assert by_time.take([1]).tolist() == [[[3, -3], [4, -4], [5, -5]]]
    assert by_column.take([1]).tolist() == [[[3, 4, 5], [-3, -4, -5]]]
    assert (by_time.table.column_axis, by_column.table.column_axis) == (1, 0)
    assert by_time.limits["increment"].tolist() == [[1, 0]]
    assert by_column.limits["increment"].tolist() == [[1], [0]]
    mirror = nn.Conv1d(2, 2, 1, bias=False)  # it knows that b = −a
    mirror.weight.data = -torch.eye(2).flip(0)[..., None]
    square = fitted(mirror, window=2, stride=2)
    assert square.table.column_axis == 0 and "--layout ntc" in notes_of(square)[-1]
    assert fitted(mirror, window=2, stride=2, layout="ntc").table.column_axis == 1


def test_columns_that_do_not_fit_the_model_are_listed(saved):
    model = alma.Autoencoder(nn.Linear(2, 2))
    with pytest.raises(alma.AlmaError, match=r"3 numeric columns.*level, flow, pump.*--columns"):
        samples_for(model, saved(CLEAN), DataOptions())
    assert samples_for(model, saved(CLEAN), DataOptions(columns=NAMES[:2])).shape == (2,)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([(None, None), (2, "ntc"), (3, "nct"), (7, "nct")]))
def test_the_written_table_gives_the_attacked_inputs_back(tmp_path_factory, seed, form):
    random, path = np.random.default_rng(seed), tmp_path_factory.mktemp("t") / "attacked.csv"
    scales = 10.0 ** random.integers(-6, 7, 3)
    frame = pd.DataFrame(random.normal(5, 1, (23, 3)) * scales, columns=list("abc"))
    columns = pd.DataFrame({"column": list("cab"), "mean": 5 * scales[[2, 0, 1]]})
    options = {
        "columns": columns.assign(std=scales[[2, 0, 1]] / 3),
        "window": form[0],
        "stride": form[0],
    }
    samples = opened(frame, layout=form[1], **options)
    expected, chosen = everything(samples), np.flatnonzero(random.random(len(samples)) < 0.7)
    moves = random.normal(size=expected.shape) * (random.random(expected.shape) < 0.5)
    expected[chosen] += torch.from_numpy(moves).float()[chosen]
    write_attacked(path, samples, ((part, expected[part]) for part in np.array_split(chosen, 3)))
    assert torch.equal(everything(opened(path, layout=form[1], **options)), expected)
    differs = pd.read_csv(path, converters=dict.fromkeys("abc", float)) != frame
    assert differs.to_numpy().sum() == (expected != everything(samples)).sum()


def test_written_values_are_whole_steps_within_their_bounds_and_text_stays_text(saved, tmp_path):
    data = saved('=a,b,c,note,n\n0.1,0,1.50,=1+1,-3\n0.7,1,2.0,"x,""y",+A1\n')
    columns = "column,mean,std,high,increment\n=a,.37,.7,,.1\nb,.3,.458,1,1\nc,.2,.3,2.123456789,\n"
    columns = saved(columns, "columns.csv")
    samples, out = opened(data, columns=columns), tmp_path / "out.csv"
    steps = torch.tensor([[2, 1, 0], [-7, -1, 0]]) * samples.limits["increment"].float()
    attacked = everything(samples) + steps
    attacked[1, 2] = samples.limits["bounds"][1][2]
    write_attacked(out, samples, [([0, 1], attacked)])
    header, first, second = rows_in(out)
    assert header[0] == "'=a" and first == ["0.3", "1", "1.50", "'=1+1", "-3"]
    assert second[:2] == ["0", "0"] and second[3:] == ['x,"y', "'+A1"]
    assert 2.1234567 <= float(second[2]) <= 2.123456789
    back = everything(opened(out, columns=columns))
    written = torch.from_numpy(
        samples.table.columns.scaled(samples.table.in_file_units([0, 1], attacked))
    )[:, 0]
    assert torch.equal(back, written)
    torch.testing.assert_close(back, attacked, rtol=0, atol=3e-7)


def test_a_failed_write_leaves_no_file(saved, tmp_path):
    batches = [([0], torch.ones(1, 3)), ([1], torch.ones(1, 2))]
    with pytest.raises(ValueError, match="reshape"):
        write_attacked(tmp_path / "out" / "attacked.csv", opened(saved(CLEAN)), batches)
    assert not list((tmp_path / "out").iterdir())


def test_control_characters_are_escaped_in_names_and_kept_in_cells(saved, tmp_path):
    names = ["level\n(m)", "\x1b[2Jflow"]
    data, out = saved('"level\n(m)",\x1b[2Jflow,note\n1,2,"a\nb\x07"\n3,4,c\n'), tmp_path / "o.csv"
    write_attacked(out, opened(data, columns=names), [])
    assert rows_in(out)[:2] == [[r"level\n(m)", r"\x1b[2Jflow", "note"], ["1", "2", "a\nb\x07"]]
    assert everything(opened(out, columns=names)).tolist() == [[1, 2], [3, 4]]


def test_a_forgotten_mean_is_pointed_out(saved):
    samples = opened(saved(CLEAN), columns=saved("column,mean\nlevel,1\nflow,\n", "columns.csv"))
    assert "mean of flow was left out" in notes_of(samples)[0]
    assert samples.take([0]).tolist() == [[0.5, -20.25]]
