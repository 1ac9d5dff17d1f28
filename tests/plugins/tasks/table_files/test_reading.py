import csv
import datetime
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import ReadingOptions, read_table, write_csv

pytest.importorskip("pandas")

CLEAN = """\
Day,City,Weight,Price
2024-01-05,Zürich,1.25,1200.5
2024-01-17,Köln,NA,80
2024-02-03,São Paulo,-4.5,15300.75
2024-02-21,Zürich,0.5,9
"""
HEADER, *ROWS = CLEAN.splitlines()
BODY = "\n".join(ROWS)
EXPECTED = [
    [datetime.datetime(2024, *day) for day in [(1, 5), (1, 17), (2, 3), (2, 21)]],
    ["Zürich", "Köln", "São Paulo", "Zürich"],
    [1.25, np.nan, -4.5, 0.5],
    [1200.5, 80, 15300.75, 9],
]


@pytest.fixture
def read(tmp_path):
    def read(content, like=None, named=(), **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ReadingOptions(**options), like, named=named)

    return read


def contents(table):
    readers = {"number": table.numbers, "date": table.dates}
    return [readers.get(table.kind(name), table.texts)(name).tolist() for name in table.names]


def quoted(quote):
    lines = (line.replace(",", f"{quote},{quote}") for line in CLEAN.splitlines())
    return "\n".join(quote + line + quote for line in lines)


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "spaces": CLEAN.replace(",", " , "),
    "double quotes": quoted('"'),
    "single quotes": quoted("'"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "question mark": CLEAN.replace("NA", "?"),
    "spreadsheet error": CLEAN.replace("NA", "#DIV/0!"),
    "money": CLEAN.replace("15300.75", '"$15,300.75"').replace("-4.5", "(4.5)"),
    "empty edges": f"\n\n{CLEAN}\n,,,\n",
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
}
SAME_WITH_A_NOTE = {
    "Windows-1252": CLEAN.encode("cp1252"),
    "left out text above": f"Sales report\nExported,2024-03-01\n\n{CLEAN}",
    "line 1: left out text above": f"Where,,How much,\n{CLEAN}",
    "left out a second header row": f"{HEADER}\n,,kg,EUR\n{BODY}",
    "line 2: left out a second": f"{HEADER}\n,,-,$\n{BODY}",
    "line 7: left out totals or notes": f"{CLEAN}\nSource: a survey, 2024\n",
    "'Total, -2.75": f"{CLEAN}Total,,-2.75,16590.25\n",
    "1 empty row, the first on line 3": CLEAN.replace("1200.5\n", "1200.5\n\n"),
    "1 repeat of the header": CLEAN.replace("1200.5\n", f"1200.5\n{HEADER}\n"),
}


@pytest.mark.parametrize("name", SAME)
def test_other_ways_of_saving_give_the_same_table(read, name):
    table = read(SAME[name])
    np.testing.assert_equal(contents(table), EXPECTED)
    assert table.names == HEADER.split(",") and table.notes == []


@pytest.mark.parametrize("note", SAME_WITH_A_NOTE)
def test_whatever_is_left_out_or_assumed_is_noted(read, note):
    table = read(SAME_WITH_A_NOTE[note])
    np.testing.assert_equal(contents(table), EXPECTED)
    assert table.names == HEADER.split(",")
    assert len(table.notes) == 1 and note in table.notes[0]


def test_columns_go_by_loose_name_or_by_position(read):
    assert [read(CLEAN).find(key) for key in (" CI ty", 2, "-1")] == ["City", "Weight", "Price"]
    with pytest.raises(tl.UsageError, match="Did you mean 'Weight'"):
        read(CLEAN).find("wieght")
    table = read(BODY)
    np.testing.assert_equal(contents(table), EXPECTED)
    assert table.names == ["0", "1", "2", "3"] and "no header" in table.notes[0]
    assert read("x,x\n1,2\n").names == ["x", "x (2)"]
    assert len(read("x,x,x,x\n1,2,3,4\n").notes) == 1


@pytest.mark.parametrize(
    ("content", "names", "rows"),
    [
        ("green,huge,yes\nred,big,no\nred,big,yes\nred,big,yes\nred,big,no\n", "012", 5),
        ("a,b,c\nred,big,no\nblue,big,yes\n", "abc", 2),
        ("0,1,2\n1.5,2.5,3.5\n1.1,2.2,3.3\n", "012", 2),
        ("0,1,2\n3,1,5\n7,2,2\n", "012", 3),
    ],
)
def test_a_header_that_is_not_plain_is_guessed_aloud(read, content, names, rows):
    table = read(content)
    assert (table.names, len(table)) == (list(names), rows) and "header" in table.notes[0]


def test_a_name_that_the_user_gave_settles_which_row_is_the_header(read):
    content = "Details,Values\nDate,Temp\n2024-01-05,3\n2024-01-06,4\n"
    assert read(content, named=["temp"]).names == ["Date", "Temp"]
    with pytest.raises(tl.UsageError, match="--skip-rows"):
        read(content).find("Temp")
    assert read(content, skip_rows=1).names == ["Date", "Temp"]


def test_a_last_row_is_data_unless_it_shows_otherwise(read):
    grades = "grade,x\nGood,1\nPoor,2\nFair,6\n"
    assert len(read(grades + "Average,5\n")) == 4
    assert len(read(grades + "Average,3\n")) == 3
    assert len(read(grades + "Total,9\n", skip_footer=0)) == 4
    assert len(read(grades, skip_footer=1)) == 2


@pytest.mark.parametrize(
    "spelling",
    [
        *("2024-01-31", "2024/1/31", "31/01/2024", "01/31/2024", "31.01.24", "31 Jan 2024"),
        *("January 31st, 2024", "Wed, 31-Jan-2024", "20240131", "45322", "1706659200"),
        *("2024-01-31T00:00:00Z", "2024-01-31 01:30+01:30", "1/31/2024 12:00 AM"),
    ],
)
def test_date_spellings(read, spelling):
    assert read(f'when,x\n"{spelling}",1\n').dates("when")[0] == np.datetime64("2024-01-31")


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("x,y\n01/02/2024,a\n", "--day-first", {"day_first": True}, datetime.datetime(2024, 2, 1)),
        ("x;y\n1,500;a\n", "--decimal", {"decimal": ","}, 1.5),
        ("x,y\n1,a\nbad,b\n2,a\n", "line 3, column 'x'.*--missing", {"missing": "bad"}, 1),
        ("x,y\n1,a\nbad,b\n2,a\n", "--categorical", {"categorical": "x"}, "1"),
        ("x,y\n1,a\ninf,b\n", "not a finite number", {"missing": "inf"}, 1),
        ("7,x\n1,2\n3,4\n", "--header or --no-header", {"header": True}, 1),
    ],
)
def test_doubt_names_the_flag_that_settles_it(read, content, message, options, expected):
    with pytest.raises(tl.UsageError, match=message):
        contents(read(content))
    assert contents(read(content, **options))[0][0] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("x,y,z\n1,2,3\n4,5\n6,7,8\n", "line 3 has 2 cells"),
        ("x,y\n1,2\n4,5,6\n6,7\n8,9\n", "line 3 has 3 cells"),
        ('x,y\n1,"a\n2,b\n3,c\n', "line 2 has a quote"),
        (bytes(range(256)), "not a text file"),
        (b"PK\x03\x04 and no more", "not a readable xlsx"),
        (b"\xd0\xcf\x11\xe0", "is an xls file"),
    ],
)
def test_a_broken_file_is_refused(read, content, message):
    with pytest.raises(tl.TapeloomError, match=message):
        read(content)


def test_a_dialect_settles_a_short_file_of_the_same_kind(read):
    first = read("d;x;c\n31/01/2024;1,5;Омск\n".encode("cp1251"), encoding="cp1251")
    contents(first)
    later = read("d;x;c\n01/02/2024;1.500;Тверь\n".encode("cp1251"), first.dialect)
    assert contents(later) == [[datetime.datetime(2024, 2, 1)], [1500], ["Тверь"]]
    assert read("d,x,c\n01/02/2024,1.500,a\n", first.dialect).numbers("x") == [1.5]


def test_a_code_page_that_was_found_settles_a_file_too_short_to_show_it(read):
    first = read("x,c\n1,Новосибирск\n".encode("cp1251"))
    later = read("x,c\n2,Уфа\n".encode("cp1251"), first.dialect)
    assert [*first.texts("c"), *later.texts("c")] == ["Новосибирск", "Уфа"]


def test_a_short_file_of_words_has_no_header_if_the_first_had_none(read):
    assert len(read("red,big\nblue,small\n", {"names": ["0", "1", "2"]})) == 2


def test_xlsx(read):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["x", "y"], [1.234, "1,5"]):
        book.active.append(row)
    sheet = book.create_sheet("Data")
    for row in (["A title"], [], HEADER.split(","), *zip(*EXPECTED, strict=True)):
        sheet.append([None, *(value if value == value else None for value in row)])
    book.save(saved := io.BytesIO())
    table = read(saved.getvalue())
    np.testing.assert_equal(contents(table), EXPECTED)
    assert "--sheet" in table.notes[0] and table.where(0).endswith("row 4")
    assert contents(read(saved.getvalue(), sheet="sheet")) == [[1.234], [1.5]]


def test_a_data_frame_reads_like_its_file():
    import pandas as pd

    frame = pd.read_csv(io.StringIO(CLEAN), parse_dates=["Day"])
    for source in (frame, frame.convert_dtypes(), frame.set_index("Day"), frame.to_dict("records")):
        np.testing.assert_equal(contents(read_table(source)), EXPECTED)


@given(
    st.lists(
        st.tuples(st.text('ab ,;"\né', min_size=1).map("x{}x".format), st.floats(-1e9, 1e9)),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([("text", "number"), *rows])
    table = read_table(path, ReadingOptions(decimal="."))
    assert list(zip(*contents(table), strict=True)) == rows


def test_written_text_is_never_a_formula():
    write_csv(["=a"], [["@b"], [" +c"], ["d;=e"], ["-1.5"], [-2.0], ["<=5"]], out := io.StringIO())
    assert out.getvalue().splitlines() == ["'=a", "'@b", "' +c", "d;'=e", "-1.5", "-2", "<=5"]


def test_a_far_cell_adds_one_column_and_a_narrow_gap_keeps_its_place(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["a", None, "b"], [1, None, 2], [3, None, 4]):
        book.active.append(row)
    book.active.cell(1, 16384, "note")
    book.save(tmp_path / "far.xlsx")
    table = read_table(tmp_path / "far.xlsx")
    assert table.names == ["a", "1", "b", "note"]
    assert table.numbers("b").tolist() == [2, 4]
