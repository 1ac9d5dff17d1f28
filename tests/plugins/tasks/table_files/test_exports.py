"""Cells and layouts as loggers, dashboards and statistics offices write them."""

import numpy as np
import pytest

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import ReadingOptions, read_table

pandas = pytest.importorskip("pandas")
NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(text, like=None, **options):
        (tmp_path / "a.csv").write_text(text, encoding="utf-8")
        return read_table(tmp_path / "a.csv", ReadingOptions(**options), like)

    return read


def column(cells):
    return "n;x\n" + "".join(f"{row};{cell}\n" for row, cell in enumerate(cells))


@pytest.mark.parametrize(
    "cell",
    [
        *("2021063014", "202106301400", "20210630140000", "20210630T140000Z", "20210630:1400"),
        *("1625061600000000", "1625061600000000000", "1.6250616e18"),
        *("30.06.2021 14:00 - 30.06.2021 14:15", "2021-06-30 14:00 – 14:30"),
        "30/06/2021 14:00:00 (CEST) - 30/06/2021 15:00:00 (CEST)",
        *("2021-06-30 16:00:00 CEST", "2021-06-30T16:00+02:00[Europe/Rome]"),
        "Wed Jun 30 2021 10:00:00 GMT-0400",
        *("2021-06-30T14:00Z/2021-06-30T15:00Z", "6/30/2021 2:00 PM to 6/30/2021 3:00 PM"),
    ],
)
def test_stamps_counts_and_intervals(read, cell):
    assert read(column([cell])).dates("x")[0] == np.datetime64("2021-06-30T14")


def test_an_intervals_end_is_no_offset(read):
    hours = [f"2021-06-30 {hour}:00-{hour + 1}:00" for hour in (10, 11, 12)]
    assert [time.hour for time in read(column(hours)).dates("x").tolist()] == [10, 11, 12]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["950 W", "1.1 kW", "0 W", "500 mW"], [950, 1100, 0, 0.5]),
        (["1,5 MWh", "800 kWh"], [1500, 800]),
        (["2.5 kW", "3 kW"], [2.5, 3]),
        (["-3.5°F", "12 °F"], [-3.5, 12]),
        (["293.5 K", "290 K"], [293.5, 290]),
        (["12.5K", "3K"], [12_500, 3000]),
        (["870", "1.2 K", "3 Mil"], [870, 1200, 3e6]),
        (["$1.5B", "$900M", "-"], [1.5e9, 9e8, NAN]),
        (["512 B", "1.5 KiB"], [512, 1536]),
        (["250 ms", "1.5 s", "2 min"], [0.25, 1.5, 120]),
        (["12 µg/m³", "1 mg/m³"], [12, 1000]),
        (["4", "Unknown", "offline", "5"], [4, NAN, NAN, 5]),
    ],
)
def test_units_magnitudes_and_states(read, cells, expected):
    table = read(column(cells))
    np.testing.assert_equal(table.numbers("x"), expected)
    assert table.notes


def test_a_later_file_keeps_the_unit_of_training(read):
    first = read(column(["950 W", "1.1 kW"]))
    first.numbers("x")
    assert read(column(["2.5 kW"]).upper().replace("K", "k"), first.dialect).numbers("X") == [2500]
    with pytest.raises(tl.UsageError, match="'3 V' is not a number in W"):
        read(column(["3 V"]), first.dialect).numbers("x")


@pytest.mark.parametrize("cells", [["20 °C", "68 °F"], ["1", "2", "3x"]])
def test_units_that_disagree_are_refused(read, cells):
    with pytest.raises(tl.UsageError, match="is not a number"):
        read(column(cells)).numbers("x")


def test_codes_and_few_levels_stay_labels(read):
    seats = [f"{row}{seat}" for row in range(1, 9) for seat in "ABC"]
    assert read(column(seats)).kind("x") == "text"
    assert read(column(["1", "2", "unknown"] * 3)).kind("x") == "text"
    assert read(column([f"{size} kg" for size in range(20)])).kind("x") == "number"


def test_a_sentinel_is_missing_or_named(read):
    light = [0, 0, -9999, *range(100, 20_000, 900), -9999]
    table = read(column(light))
    assert np.isnan(table.numbers("x")).sum() == 2 and "--missing=-9999" in table.notes[0]
    assert np.isnan(read(column([5, -9999]), table.dialect).numbers("x")[1])
    assert read(column(light), not_missing="-9999").numbers("x")[2] == -9999
    table = read(column([*range(20), 32767, 32767]))
    assert table.numbers("x")[-1] == 32767 and "pass --missing=32767" in table.notes[0]
    table = read(column([*range(-120, 50), -99, 0, 0]))
    assert not np.isnan(table.numbers("x")).any() and not table.notes


def test_a_model_of_the_first_release_reads_as_it_did(read):
    old = {"names": ["n", "x"]}
    assert read(column([*range(20), -999, -999]), old).numbers("x")[-1] == -999
    assert read(column(["2021063014"]), old).dates("x")[0] == np.datetime64(2021063014, "s")
    hours = [f"2021-06-30 {hour}:00-{hour + 1}:00" for hour in (10, 11, 12)]
    assert read(column(hours), old).dates("x")[0] == np.datetime64("2021-06-30T21")
    assert read("a,a\nX,Y\n1,2\n3,4\n", {"names": ["a", "a (2)"]}).names == ["a", "a (2)"]


def test_a_model_of_the_second_release_keeps_its_units_and_sentinels(read):
    old = {"rules": 2, "names": ["n", "x"], "units": {"x": "W"}, "sentinels": {"x": [-99.0]}}
    values = read(column(["2 kW", "-99", "-999", "-999"]), old).numbers("x")
    np.testing.assert_equal(values, [2000, NAN, -999, -999])


def test_not_missing_keeps_a_label(tmp_path):
    data = {"x": np.arange(60.0) % 3, "country": ["NA", "ZA", "BW"] * 20}
    pandas.DataFrame(data).to_csv(path := tmp_path / "a.csv", index=False)
    assert "--not-missing 'NA'" in read_table(path).advice_on_missing("country")
    table = read_table(path, ReadingOptions(not_missing="NA"))
    for each in (table, read_table(path, like=table.dialect)):
        assert each.texts("country").tolist() == data["country"]


@pytest.mark.parametrize(
    "text",
    [
        "day,a,b\n2024-01-01,1,2\n# battery changed\n2024-01-02,3,4\n",
        "day,a,b\n2024-01-01,1,2\n#note,new,probe\n2024-01-02,3,4\n",
        "Logger 7\nday,a,b\n,V,A\n2024-01-01,1,2\n\nLogger 8\nday,a,b\n,V,A\n2024-01-02,3,4\n",
        "#type,int,int\nday,a,b\n2024-01-01,1,2\n#type,int,int\nday,b,a\n2024-01-02,4,3\n",
        "day,a,b\nTS,volts,amps\n,Avg,Max\n2024-01-01,1,2\n2024-01-02,3,4\n",
        "day,a,b\nUTC,,\n2024-01-01,1,2\n2024-01-02,3,4\n",
        "Field,a,b\nSite,north,north\nday,,\n2024-01-01,1,2\n2024-01-02,3,4\n",
    ],
)
def test_annotations_and_headers_wherever_they_are(read, text):
    table = read(text)
    assert table.names == ["day", "a", "b"] and "left out" in table.notes[0]
    assert [table.numbers(name).tolist() for name in "ab"] == [[1, 3], [2, 4]]


def test_a_column_filled_down_through_the_header_rows(read):
    table = read("Field,a,b,note\nSite,x,x,ok\nday,,,ok\n2024-01-01,1,2,ok\n2024-01-02,3,4,ok\n")
    assert (table.names, len(table)) == (["day", "a", "b", "note"], 2)


@pytest.mark.parametrize(
    "top", ["Price,Low,Low,High,High\nShare,X,Y,X,Y\nDate,,,,", ",Low,,High,\nDate,X,Y,X,Y"]
)
def test_names_that_repeat_are_completed_from_another_header_row(read, top):
    table = read(f"{top}\n2024-01-01,1,2,3,4\n2024-01-02,5,6,7,8\n")
    assert table.names == ["Date", "Low X", "Low Y", "High X", "High Y"]


@pytest.mark.parametrize(
    "headings", ["2001,2002,2003", "Y2001,Y2002,Y2003", "2001 [YR2001],2002 [YR2002],2003 [YR2003]"]
)
def test_a_wide_table_is_made_long(read, headings):
    text = f"Harvests\n\nkind,farm,{headings}\noats,A,..,2,3\noats,B,4,,6\noats,C,,,\n"
    table = read(text, wide=True)
    for each in (table, read(text, table.dialect)):
        assert each.texts(each.names[0]).tolist() == list("AABBB")
        assert each.numbers("time").tolist() == [2002, 2003, 2001, 2002, 2003]
        np.testing.assert_equal(each.numbers("value"), [2, 3, 4, NAN, 6])


def test_wide_rows_may_need_several_labels():
    months = pandas.period_range("2024-01", periods=2, freq="M")
    frame = pandas.DataFrame(
        {"shop": list("aab"), "item": list("xyx")} | dict.fromkeys(months, 1.5)
    )
    table = read_table(frame, ReadingOptions(wide=True))
    assert table.texts(table.names[0])[::2].tolist() == ["a / x", "a / y", "b / x"]
    assert table.dates("time")[1] == np.datetime64("2024-02")
    with pytest.raises(tl.UsageError, match="headings should be times"):
        read_table(frame[["shop", "item"]], ReadingOptions(wide=True))
