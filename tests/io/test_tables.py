import csv
import datetime
import io
from dataclasses import replace

import numpy as np
import pytest

from circlet.io import registry
from circlet.io.signal_file import FileFormatError, ReadOptions
from circlet.io.table.delimited import read_matrix
from circlet.pipeline.table import describe_columns, merge_series, split_series

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLEAN = "time,volts,site,amps\n0.0,1.5,a,-2\n0.5,,b,7.25\n1.0,1234.5,c,3\n1.5,-0.25,d,4\n"
VALUES = [[1.5, -2], [np.nan, 7.25], [1234.5, 3], [-0.25, 4]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN.encode(),
    "european": EUROPEAN.encode(),
    "grouped": EUROPEAN.replace("1234", "1.234").encode(),
    "quoted groups": CLEAN.replace("1234.5", '"1,234.5"').encode(),
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.replace("amps", "µA").replace(",a,", ",é,").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "title": ("Run 7,,,\nRate,2\n,,,\n" + CLEAN).encode(),
    "units": CLEAN.replace("amps\n", "amps\n(s),(V),,(A)\n").encode(),
    "empty rows": (CLEAN.replace("7.25\n", "7.25\n\n,,,\n") + "\n,,,\n").encode(),
    "comments": ("# made by a logger, v2\n" + CLEAN.replace("7.25\n", "7.25\n# paused\n")).encode(),
    "total": (CLEAN + "Total,1235.75,,12.25\n").encode(),
    "missing tokens": CLEAN.replace(",,b", ",#N/A,b").encode(),
    "spaces": CLEAN.replace(",", ", ").encode(),
    "aligned": CLEAN.replace(",,", ",NaN,").replace(",", "   ").encode(),
    "quoted text": CLEAN.replace(",a,", ',"a, ""b""\nc",').encode(),
    "dates": b"when,v,i\n2024-01-01,1.5,-2\n2024-01-02,,7.25\n2024-01-03,1234.5,3\n2024-01-04,-0.25,4",
    "no header": CLEAN.split("\n", 1)[1].encode(),
    "pandas": b",0,1\n0,1.5,-2.0\n1,,7.25\n2,1234.5,3.0\n3,-0.25,4.0\n",
}


def read_bytes(tmp_path, data, **options):
    (tmp_path / "a.csv").write_bytes(data)
    return registry.read_signal(tmp_path / "a.csv", ReadOptions(**options))


@pytest.mark.parametrize("style", VARIANTS)
def test_table_round_trip_is_independent_of_dialect(tmp_path, style):
    signal = read_bytes(tmp_path, VARIANTS[style])
    np.testing.assert_array_equal(signal.samples, VALUES)
    registry.write_signal(tmp_path / "same.csv", signal)
    assert (tmp_path / "same.csv").read_bytes() == VARIANTS[style]
    changed = np.nan_to_num(signal.samples) + 0.5
    registry.write_signal(tmp_path / "changed.csv", replace(signal, samples=changed))
    np.testing.assert_array_equal(registry.read_signal(tmp_path / "changed.csv").samples, changed)


def test_write_formats_only_changed_cells(tmp_path):
    signal = read_bytes(tmp_path, EUROPEAN.replace(";b;", ';"b";').encode(), columns=("Volts",))
    registry.write_signal(tmp_path / "b.csv", replace(signal, samples=np.nan_to_num(signal.samples, nan=8.5)))
    assert (tmp_path / "b.csv").read_text() == EUROPEAN.replace(";;b;", ';8,5;"b";')


def test_write_converts_csv_to_tsv(tmp_path):
    registry.write_signal(tmp_path / "b.tsv", read_bytes(tmp_path, CLEAN.encode()))
    assert (tmp_path / "b.tsv").read_text() == CLEAN.replace(",", "\t")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("v\n1,5\n2,25\n-3\n", [[1.5], [2.25], [-3]]),
        ("0,05\n2,25\n-3,5\n", [[0.05], [2.25], [-3.5]]),
        ("a,b\n9,5\n2,25\n3,1\n", [[9, 5], [2, 25], [3, 1]]),
        ("v\n1\n2\n\n4\n5\n", [[1], [2], [np.nan], [4], [5]]),
        ("a,b\n5,1\n,\n\n4,7\n9,2\n3,3\n1,8\n", [[5, 1], [np.nan] * 2, [4, 7], [9, 2], [3, 3], [1, 8]]),
        ("v;T\n1,234;20,5\n0,5;20,1\n3;20,7\n", [[1.234, 20.5], [0.5, 20.1], [3, 20.7]]),
        ("v,label\n1e-9,0\n3e-9,2\n2e-9,1\n", [[1e-9], [3e-9], [2e-9]]),
    ],
)
def test_read_parses_small_tables(tmp_path, text, values):
    np.testing.assert_array_equal(read_bytes(tmp_path, text.encode()).samples, values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5\n7,25\n3,5\n", "one number or two"),
        ("t;v\n1;1.234\n2;987\n", "line 2: '1.234'.*--decimal"),
        ("t,v\n1,5\n2,ERR\n3,6\n4,1\n", "line 3: 'ERR' in v"),
        ("t,v\n1,ERR\n2,5\n3,6\n4,1\n", "line 2: 'ERR' in v"),
        ("v\n2.5\n3.5\n1.5\n#DIV/0!\n", "line 5: '#DIV/0!' in v"),
        ("t,v\n1,5\n2,inf\n3,6\n4,1\n", "line 3: 'inf' in v"),
        ("t,v\n1,5.5\n2,3,5\n3,6.5\n4,1.5\n", "line 3 has 3 cells"),
        ("t,v,w\n1,5.5,2\n2,3.5,1\n3,4.5,7\n4,6", "truncated in line 5"),
        ("name,town\nAda,London\n", "no column of numbers"),
        ("t,v\n", "no column of numbers"),
        ("t,v,foo\n1,5.5,7\n2,3.5,1\n3,4.5,9\n", "foo.*--columns.* v"),
        ("time,zip\n1,10001\n2,94105\n3,60601\n", r"time \(time.*zip \(identifier.*--columns"),
    ],
)
def test_read_rejects_ambiguous_or_malformed_table(tmp_path, text, message):
    with pytest.raises(FileFormatError, match=message):
        read_bytes(tmp_path, text.encode())


def test_read_lists_choices_for_unknown_column(tmp_path):
    with pytest.raises(FileFormatError, match="time, volts, site, amps"):
        read_bytes(tmp_path, CLEAN.encode(), columns=("ohms",))


ROW_COUNT = 300
INDICES = np.arange(ROW_COUNT)
RNG = np.random.default_rng(0)
WAVE = np.sin(INDICES / 15)
TEMPERATURES = np.round(10 + 3 * WAVE + RNG.normal(0, 0.5, ROW_COUNT), 2)
UNIX_TIMES = 1_700_000_000 + np.cumsum(RNG.integers(50, 70, ROW_COUNT))
DATES = [datetime.date(2020, 1, 1) + datetime.timedelta(index) for index in range(ROW_COUNT)]
NON_MEASUREMENTS = {
    "YYYYMMDD": [f"{date:%Y%m%d}" for date in DATES],
    "obs": [f"{date:%Y%m%d}1230" for date in DATES],
    "period": [f"{date:%Y%m}" for date in DATES],
    "created_at": UNIX_TIMES,
    "received": UNIX_TIMES[::-1] * 1000 + RNG.integers(0, 200_000, ROW_COUNT),
    "logged": UNIX_TIMES + RNG.random(ROW_COUNT).round(3),
    "excel": 45000 + np.cumsum(RNG.random(ROW_COUNT)).round(5),
    "weekday": INDICES % 7,
    "HHMM": INDICES * 30 // 60 % 24 * 100 + INDICES * 30 % 60,
    "Time (s)": np.cumsum(RNG.random(ROW_COUNT)).round(3) % 100,
    "deviceId": RNG.integers(1001, 1006, ROW_COUNT),
    "zip": RNG.choice(["02134", "10001", "94105"], ROW_COUNT),
    "order_no": 5000 + INDICES + RNG.integers(0, 9, ROW_COUNT),
    "kunde": RNG.integers(10_000, 99_999, ROW_COUNT),
    "firmware version": RNG.choice([1.1, 1.2, 2.0], ROW_COUNT),
    "door": INDICES // 40 % 2,
    "STN": [260] * ROW_COUNT,
    "packets": INDICES % 256,
    "tags": ["3;7;9"] * ROW_COUNT,
    "paths": ["100|200|300|400"] * ROW_COUNT,
}
MEASUREMENTS = {
    "Flow (m3/s)": np.round(5 + np.sin(INDICES / 200), 1),
    "speed_m_s": np.round(INDICES / 100, 1) + np.round(WAVE, 1),
    "response_time": RNG.gamma(2, 10, ROW_COUNT).round(1),
    "Id (A)": TEMPERATURES[::-1],
    "sensor1": RNG.integers(0, 1024, ROW_COUNT),
    "kraft": np.rint(512 + 100 * WAVE + RNG.normal(0, 20, ROW_COUNT)).astype(int),
    "padded": [f"{value:04.0f}" for value in 512 + 100 * WAVE + RNG.normal(0, 20, ROW_COUNT)],
    "vib": np.rint(RNG.normal(0, 50, ROW_COUNT)).astype(int),
    "photons": RNG.poisson(100, ROW_COUNT),
    "sample_1": TEMPERATURES[::-1],
}


def read_columns(tmp_path, columns, /, **options):
    text = io.StringIO()
    csv.writer(text).writerows([columns, *zip(*columns.values(), strict=True)])
    return read_bytes(tmp_path, text.getvalue().encode(), **options)


@pytest.mark.parametrize("name", NON_MEASUREMENTS)
def test_read_excludes_and_reports_non_measurement(tmp_path, name):
    for columns in ({"temp": TEMPERATURES, name: None}, {name: None, "temp": TEMPERATURES}):
        signal = read_columns(tmp_path, columns | {name: NON_MEASUREMENTS[name]})
        np.testing.assert_array_equal(signal.samples, TEMPERATURES[:, None])
        message, fields = describe_columns(signal)
        assert name in message
        assert (fields["columns"], list(fields["unchanged_columns"])) == (["temp"], [name])


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_read_includes_measurement(tmp_path, name):
    signal = read_columns(tmp_path, {"time": INDICES, "temp": TEMPERATURES, name: MEASUREMENTS[name]})
    assert signal.metadata.names == ["temp", name]


def test_read_requires_columns_for_ambiguous_integers(tmp_path):
    columns = {"temp": TEMPERATURES, "gear": np.rint(3 + 2 * np.sin(INDICES / 5)).astype(int)}
    with pytest.raises(FileFormatError, match=r"gear.*--columns.*temp"):
        read_columns(tmp_path, columns)
    assert read_columns(tmp_path, columns, columns=("gear",)).metadata.names == ["gear"]


def test_read_distinguishes_numeric_header_from_data(tmp_path):
    assert read_columns(tmp_path, {400: TEMPERATURES, 450: TEMPERATURES[::-1]}).metadata.names == ["400", "450"]
    assert len(read_columns(tmp_path, {10.5: TEMPERATURES, 11: TEMPERATURES + 1}).samples) == ROW_COUNT + 1
    columns = {400.5: TEMPERATURES, 450.5: TEMPERATURES[::-1]}
    with pytest.raises(FileFormatError, match="--header"):
        read_columns(tmp_path, columns)
    assert len(read_columns(tmp_path, columns, header=True).samples) == ROW_COUNT
    assert len(read_columns(tmp_path, columns, header=False).samples) == ROW_COUNT + 1


def test_read_treats_fill_value_as_missing(tmp_path):
    values = np.where(INDICES == 7, -9999, TEMPERATURES)
    with pytest.warns(UserWarning, match="-9999 in temp"):
        signal = read_columns(tmp_path, {"time": INDICES, "temp": values})
    assert np.flatnonzero(np.isnan(signal.samples)).tolist() == [7]
    registry.write_signal(tmp_path / "b.csv", signal)
    assert (tmp_path / "b.csv").read_bytes() == (tmp_path / "a.csv").read_bytes()


INTERLEAVED = INDICES % 3
SHUFFLED = RNG.integers(0, 3, ROW_COUNT)
STACKED = INDICES // 100
LONG_FORMATS = {
    "interleaved": (INTERLEAVED, {"time": INDICES // 3, "sensor": np.array(["a", "b", "c"])[INTERLEAVED]}),
    "numeric key": (INTERLEAVED, {"": INDICES, "foo": INTERLEAVED + 1, "t": INDICES // 3}),
    "depth key": (INTERLEAVED, {"date": np.repeat(DATES[:100], 3), "depth_m": INTERLEAVED + 0.5}),
    "event log": (SHUFFLED, {"ts": UNIX_TIMES, "what": np.array(["a", "b", "c"])[SHUFFLED]}),
    "misspelled key": (INTERLEAVED, {"time": INDICES // 3, "sensor": ["A.", "b", "c"] + ["a", "b", "c"] * 99}),
    "stacked": (STACKED, {"station": STACKED + 260, "time": INDICES % 100}),
    "stacked without time": (STACKED, {"subject": np.array(["a", "b", "c"])[STACKED]}),
    "two keys": (INDICES % 6, {"time": INDICES // 6, "site": INDICES % 2, "var": np.array([*"abc"])[INTERLEAVED]}),
}


@pytest.mark.parametrize("name", LONG_FORMATS)
def test_split_series_separates_long_format(tmp_path, name):
    series_indices, columns = LONG_FORMATS[name]
    values = TEMPERATURES + 100 * series_indices
    signal = read_columns(tmp_path, columns | {"value": values})
    assert signal.metadata.names == ["value"]
    parts = split_series(signal)
    expected = [values[series_indices == index].tolist() for index in dict.fromkeys(series_indices)]
    assert [part.samples[:, 0].tolist() for part in parts] == expected
    merged = merge_series(signal, [replace(part, samples=part.samples + 1) for part in parts])
    np.testing.assert_array_equal(merged.samples[:, 0], values + 1)
    assert f"{len(parts)} series" in describe_columns(signal)[0]


@pytest.mark.parametrize(
    "columns",
    [
        {"time": INDICES // 10, "site": ["A"] * ROW_COUNT},
        {"time": INDICES, "status": np.where(TEMPERATURES > 10, "high", "low")},
        {"time": INDICES, "phase": np.array(["heat", "hold", "cool"])[STACKED]},
        {"year": 2000 + INDICES // 12, "month": [f"M{chr(65 + index % 12)}" for index in INDICES]},
        {"date": np.repeat(DATES[:25], 12), "hour": INDICES % 12},
    ],
)
def test_split_series_keeps_single_series(tmp_path, columns):
    assert len(split_series(read_columns(tmp_path, columns | {"temp": TEMPERATURES}))) == 1


def test_read_requires_series_option_without_key_column(tmp_path):
    columns = {"time": INDICES // 3, "value": TEMPERATURES + 100 * INTERLEAVED}
    with pytest.raises(FileFormatError, match="--series"):
        read_columns(tmp_path, columns)
    assert len(split_series(read_columns(tmp_path, columns, series=("none",)))) == 1
    assert len(split_series(read_columns(tmp_path, columns | {"k": STACKED}, series=("k",)))) == 3


def test_split_series_sorts_shuffled_timestamps(tmp_path, rng):
    order = rng.permutation(ROW_COUNT)
    for times in (UNIX_TIMES, np.array(DATES)):
        (series,) = split_series(read_columns(tmp_path, {"when": times[order], "temp": TEMPERATURES[order]}))
        np.testing.assert_array_equal(series.samples[:, 0], TEMPERATURES)


def test_read_matrix_returns_every_column(tmp_path):
    (tmp_path / "kernel.txt").write_text("0 1 0\n1 4 1\n0 1 0\n")
    np.testing.assert_array_equal(read_matrix(tmp_path / "kernel.txt"), [[0, 1, 0], [1, 4, 1], [0, 1, 0]])


@pytest.mark.parametrize("seed", range(20))
def test_table_round_trip_preserves_bytes_and_other_cells(tmp_path, seed):
    rng = np.random.default_rng(seed)
    names = rng.permutation([*rng.choice(list(NON_MEASUREMENTS), 3, replace=False), "temp"]).tolist()
    columns = [NON_MEASUREMENTS.get(name, TEMPERATURES) for name in names]
    dialect = {"delimiter": rng.choice([*",;\t|"]), "quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item()}
    text = io.StringIO()
    csv.writer(text, lineterminator=rng.choice(["\n", "\r\n"]), **dialect).writerows(
        [names, *zip(*columns, strict=True)]
    )
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    signal = read_bytes(tmp_path, text.getvalue().encode(encoding))
    registry.write_signal(tmp_path / "same.csv", signal)
    assert (tmp_path / "same.csv").read_bytes() == text.getvalue().encode(encoding)
    registry.write_signal(tmp_path / "changed.csv", replace(signal, samples=signal.samples + 0.125))
    rows = list(csv.reader((tmp_path / "changed.csv").read_text(encoding).splitlines(), **dialect))
    for (name, *cells), expected in zip(zip(*rows, strict=True), columns, strict=True):
        if name == "temp":
            np.testing.assert_allclose(np.array(cells, float), expected + 0.125)
        else:
            assert cells == list(map(str, expected))
