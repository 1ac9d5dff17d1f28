"""A row means the same alone and among others, and its copies share its side of the split."""

import numpy as np
import pytest

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import ReadingOptions, read_table
from tapeloom_plugins.tasks.tables.model import TableModel
from tapeloom_plugins.tasks.tables.schema import Schema
from tapeloom_plugins.tasks.tables.training import first_copies, held_out_with_copies

pd = pytest.importorskip("pandas")
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=120)


def train(data, **options):
    recipe = tl.tasks.TableRecipe(units=2, members=1)
    return TableModel.train(data, "y", recipe=recipe, max_steps=0, backend="numpy", **options)


def values(model, data):
    schema = Schema.of(model.model)
    return schema.values(schema.open(data, None))


@pytest.fixture
def file(tmp_path):
    def write(*lines):
        (tmp_path / "a.csv").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "a.csv"

    return write


def test_training_alone_decides_which_numbers_are_sentinels():
    signal, depth = -np.arange(120.0), np.append(np.arange(119.0), -9999)
    model = train({"signal": signal, "depth": depth, "y": NOISE})
    later = {"signal": [-99, -99, -45, -999], "depth": [-9999, -999, -99, -99]}
    expected = [[-99, np.nan], [-99, np.nan], [-45, -99], [np.nan, -99]]
    np.testing.assert_equal(values(model, later), expected)
    for row, wanted in zip(pd.DataFrame(later).to_dict("records"), expected, strict=True):
        np.testing.assert_equal(values(model, row), [wanted])


@pytest.mark.parametrize("header", [["brand,a,b"], []])
@pytest.mark.parametrize(
    "row",
    ["Total,3,7", "TOTAL,,", "New York,,", "#1,,", "(none),-,-", "Esso,unknown,error", "-,-,-"],
)
def test_a_row_that_looks_like_a_title_or_a_total_is_answered_anywhere(file, header, row):
    brands = ["Esso", "Total", "New York", "#1", "(none)", "-"] * 20
    model = train({"brand": brands, "a": NOISE, "b": NOISE[::-1], "y": NOISE})
    alone, others = values(model, file(*header, row)), ["Esso,1,3", "Esso,2,4"]
    for place in range(3):
        among = values(model, file(*header, *others[:place], row, *others[place:]))
        assert len(among) == 3
        np.testing.assert_equal(among[[place]], alone)


def test_a_last_row_with_only_a_quantity_is_no_remark(file):
    model = train({"power": [f"{row} W" for row in range(120)], "x": NOISE, "y": NOISE})
    assert values(model, file("power,x", "5 W,1", "2 kW,"))[:, 0].tolist() == [5, 2000]


@pytest.mark.parametrize("header", [["rooms,price"], []])
@pytest.mark.parametrize("row", ["3+,", "3+,17K", ",1.2M"])
def test_a_first_row_of_a_level_or_a_magnitude_among_numbers_is_data(file, header, row):
    prices = [f"{size}K" for size in range(120)]
    model = train({"rooms": ["1", "2", "3+"] * 40, "price": prices, "y": NOISE})
    among = values(model, file(*header, row, "1,5", "2,7"))
    assert len(among) == 3
    np.testing.assert_equal(among[:1], values(model, file(*header, row)))


def test_texts_from_python_have_the_decimal_mark_of_the_training_file(file):
    model = train(file("x;y", *(f"1.{row:03},5;{row}" for row in range(120))))
    assert values(model, {"x": "1.500"}).tolist() == [[1500]]
    assert values(model, {"x": ["1,500", "2,5"]}).tolist() == [[1.5], [2.5]]
    assert values(model, {"x": [1.501, "-"]})[0] == 1.501


def test_marks_are_found_in_float32():
    given = np.float32([-999.9, 999.9, *NOISE[2:]])
    model = train({"x": given, "y": NOISE}, reading=ReadingOptions(missing=["999.9"]))
    np.testing.assert_equal(values(model, {"x": given[:3]})[:, 0], [np.nan, np.nan, given[2]])


def test_a_time_of_day_that_never_changed_in_training_means_little():
    times = np.datetime64("1985-01-01T07:00") + np.arange(120) * np.timedelta64(119, "D")
    model = train({"day": times, "y": NOISE})
    features, minute = Schema.of(model.model).features, np.timedelta64(1, "m")
    inputs = features.encode(values(model, {"day": times[9] + np.arange(2) * minute}))
    np.testing.assert_allclose(inputs[0], inputs[1], atol=0.01)


@pytest.mark.parametrize("name", ["row_num", "idx", "Sr. No.", "Unnamed: 0.1"])
def test_a_row_number_does_not_tell_copies_apart(name):
    model = train({name: np.arange(240), "x": np.tile(NOISE, 2), "y": np.tile(NOISE, 2)})
    assert model.columns == ("x",)


def test_a_later_footer_is_like_that_of_training_or_adds_up(file):
    rows = [f"{'ab'[row % 2]},{row},{row % 7}" for row in range(30)]
    reading = ReadingOptions(skip_footer=1)
    model = train(file("site,x,y", *rows, "All sites,5,5"), reading=reading)
    assert "All sites" not in repr(model.model.metadata["table"])
    for last, answers in {"All sites,9": 2, "Total,3": 2, "Total,8": 3, "b,3": 3}.items():
        assert len(values(model, file("site,x", "a,1", "b,2", last))) == answers


@pytest.mark.parametrize(
    ("trained", "cell", "other", "refusal"),
    [
        ("{},5", "1.500", "2.5", "--decimal"),
        ("{}.5", "1,500", "2,5", "--decimal"),
        ("{}/01/2024", "01/02/2024", "01/31/2024", "--day-first"),
        ("01.{}.2024", "01.02.2024", "31.01.2024", "--day-first"),
        ("{}", "2 kW", "900 W", "without a unit"),
    ],
)
def test_other_rows_never_change_how_an_ambiguous_cell_is_read(file, trained, cell, other, refusal):
    model = train(file("x;y", *(f"{trained.format(day)};{day}" for day in range(1, 30))))
    usual = trained.format(20)
    alone = values(model, file("x;y", f"{cell};1"))
    np.testing.assert_equal(values(model, file("x;y", f"{cell};1", f"{usual};1"))[:1], alone)
    with pytest.raises(tl.UsageError, match=refusal):
        values(model, file("x;y", f"{cell};1", f"{other};1"))


def test_each_column_keeps_its_own_spelling_of_dates(file):
    rows = [
        f"{day}/01/2024,01/{day}/2024,2024-01-01 {day}:00-{day + 1}:00,1" for day in (13, 14, 15)
    ]
    first = read_table(file("a,b,c,y", *rows))
    for name in "abc":
        first.dates(name)
    row = "02/03/2024,03/02/2024,2024-03-02 00:00-01:00"
    later = read_table(file("a,b,c", row), like=first.dialect)
    assert {later.dates(name)[0] for name in "abc"} == {np.datetime64("2024-03-02", "us")}


def test_a_later_file_has_the_separator_and_the_sheet_of_training(file, tmp_path):
    model = train(file("x z y", "1 5 2", "2 7 3", "4 1 9"), reading=ReadingOptions(separator=" "))
    assert values(model, file("x z", "3 4")).tolist() == [[3, 4]]
    book = pytest.importorskip("openpyxl").Workbook()
    book.create_sheet("Data")
    for sheet, count in zip(book, (9, 3), strict=True):
        for row in [["x", "y"], *([count + row, row / 3] for row in range(count))]:
            sheet.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert values(train(path, reading=ReadingOptions(sheet="data")), path).tolist() == [
        [3],
        [4],
        [5],
    ]


@pytest.mark.parametrize("trained", [(False, True), (0, 1), ("no", "yes"), ("FALSE", "TRUE")])
@pytest.mark.parametrize("later", [(False, True), (0.0, 1.0), ("No", "Yes"), ("false", "true")])
def test_truth_values_match_in_any_spelling(trained, later):
    model = train({"flag": list(trained) * 60, "y": NOISE})
    assert values(model, {"flag": later}).tolist() == values(model, {"flag": trained}).tolist()


@pytest.mark.parametrize(
    ("labels", "dtype", "classes"),
    [
        (["NA", "north", "?"], "category", ("?", "NA", "north")),
        (["NA", "EU", "APAC"], object, ("APAC", "EU", "NA")),
        (["NA", "YES", "NO"], object, ("NO", "YES")),
        (["NA", "cat", "dog"], object, ("cat", "dog")),
    ],
)
def test_na_is_a_class_where_it_is_a_label(labels, dtype, classes):
    rows = {"x": NOISE, "y": pd.Series(labels * 40, dtype=dtype)}
    model = train(rows)
    assert model.classes == classes and model.score(rows)["rows"] == 40 * len(classes)


def test_durations_are_seconds(file):
    waits = pd.to_timedelta(np.arange(120) * 1000.5 - 2001, "s")
    model = train({"wait": waits, "y": NOISE})
    assert values(model, {"wait": waits})[:, 0].tolist() == waits.total_seconds().tolist()
    later = file("wait,z", "1 days 00:00:01.5,0", "1:00:00,0", "2 min,0", "7,0")
    assert values(model, later)[:, 0].tolist() == [86_401.5, 3600, 120, 7]
    clock = train({"at": [f"{row // 6}:{row % 6}0" for row in range(120)], "y": NOISE})
    assert values(clock, {"at": "13:05"}).tolist() == [[47_100]]


def test_codes_with_leading_zeros_are_categories_even_once_they_lose_them():
    model = train({"zip": ["02134", "10001", "94103"] * 40, "y": NOISE})
    assert values(model, {"zip": [94103, 2134]}).tolist() == [[2], [0]]


def test_an_id_is_not_learned_from():
    rows = dict.fromkeys(("Id", "customer_id", "PassengerId", "day", "humid"), np.arange(120))
    assert train(rows | {"y": NOISE}).columns == ("day", "humid")


@pytest.mark.parametrize("targets", [NOISE, (NOISE > 0).astype("int64")])
def test_copies_share_a_side_also_when_more_are_appended(targets):
    inputs = np.column_stack([NOISE, np.where(NOISE > 1, np.nan, 0)])
    rows = np.random.default_rng(1).integers(120, size=600)

    def held(rows):
        firsts = first_copies(inputs[rows], targets[rows])
        return held_out_with_copies(targets[rows], firsts, 10, seed=0)

    marks = held(rows)
    assert not set(rows[marks]) & set(rows[~marks]) and 10 <= len(set(rows[marks])) <= 13
    assert held(rows[:400]).tolist() == marks[:400].tolist()


def test_a_table_of_few_possible_rows_is_still_validated():
    rows = {"a": list("ab") * 60, "b": list("xyz") * 40, "y": list("pqq") * 40}
    assert np.sum(train(rows).model.metadata["report"]["confusion"]["counts"]) == 12
