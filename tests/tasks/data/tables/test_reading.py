import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grukit.errors import DataError
from grukit.tasks.data import sources
from grukit.tasks.data.tables.numeric import read_numbers
from grukit.tasks.data.tables.reading import read_table
from grukit.tasks.data.tables.table import TableOptions
from grukit.tasks.data.tables.writing import csv_text
from grukit.tasks.settings import InMemory

CLEAN = "name,score\nann,1\nbob,2\ncy,3\n"


def table_of(folder, content, name="table.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(folder / name)


@pytest.mark.parametrize(
    ("content", "first_line"),
    [
        (CLEAN, 2),
        (CLEAN.replace(",", ";"), 2),
        (CLEAN.replace(",", "\t"), 2),
        (CLEAN.replace(",", " | "), 2),
        (CLEAN.replace("\n", "\r\n"), 2),
        (CLEAN.replace("\n", "\r"), 2),
        (CLEAN.replace("\n", ",\n"), 2),
        ("\ufeff" + CLEAN, 2),
        ("sep=;\n" + CLEAN.replace(",", ";"), 3),
        ("Scores of May\n\n" + CLEAN, 4),
        (CLEAN.replace("bob", "\n,\nbob") + "\n\n", 2),
        (CLEAN + "name,score\nTotal,6\n", 2),
    ],
)
def test_a_table_as_people_save_it_equals_the_clean_one(tmp_path, content, first_line):
    table = table_of(tmp_path, content)
    assert table.cells.to_dict("list") == {"name": ["ann", "bob", "cy"], "score": ["1", "2", "3"]}
    assert table.lines[0] == first_line


def test_gzip_and_the_largest_sheet_of_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this export"])
    sheet = book.create_sheet("scores")
    for row in (["name", "score"], ["ann", 1], ["bob", 2.0], ["cy", 3]):
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    clean = table_of(tmp_path, CLEAN).cells.to_dict("list")
    assert read_table(tmp_path / "book.xlsx").cells.to_dict("list") == clean
    assert table_of(tmp_path, gzip.compress(CLEAN.encode()), "table.csv.gz").cells.to_dict("list") == clean


def test_bare_quotes_swallow_no_rows(tmp_path):
    texts = ['"it opens here', "plain", 'and closes here"', '" jaws " is good']
    table = table_of(tmp_path, "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "table.tsv")
    assert table.text("text").tolist() == texts


@given(st.lists(st.text('ab ,;"\t\n', min_size=1).map(lambda text: f"x{text}y"), min_size=3, max_size=8))
def test_what_the_csv_module_quotes_comes_back(tmp_path_factory, texts):
    content = io.StringIO()
    csv.writer(content, quoting=csv.QUOTE_ALL).writerows([("text", "label"), *((text, "a") for text in texts)])
    assert table_of(tmp_path_factory.mktemp("quoted"), content.getvalue()).text("text").tolist() == texts


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        ("a,b\n", "t.csv", "a header and no rows"),
        ("a,a\n1,2\n", "t.csv", "line 1: two columns are called 'a'"),
        (CLEAN + "dee,4,5\n", "t.csv", r"line 5: 3 cell\(s\), but line 1 has 2"),
        (CLEAN.encode() + b"\x81,4\n", "t.csv", "not text in UTF-8.*--encoding"),
        (CLEAN, "t.csv.gz", "not a gzip file"),
        (CLEAN, "t.xlsx", "not a spreadsheet"),
    ],
)
def test_bad_tables_are_refused_by_line_and_cause(tmp_path, content, name, message):
    with pytest.raises(DataError, match=message):
        table_of(tmp_path, content, name)


def test_gzip_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 1000)
    with pytest.raises(DataError, match="more than 1,000 bytes"):
        table_of(tmp_path, gzip.compress(b"1\n" * 10_000), "table.csv.gz")


@pytest.mark.parametrize(
    "cells",
    [
        ("1234.5", "-2", ""),
        ("1234,5", "-2", "NA"),
        ("1.234,5", "−2,0", "#N/A"),
        ("1,234.50", "(2)", "-"),
        ("1 234,5 €", "2-", "null"),
        ("1.2345e3", "-2.", "nan"),
    ],
)
def test_spellings_of_numbers(tmp_path, cells):
    table = table_of(tmp_path, "name;value\n" + "".join(f"row;{cell}\n" for cell in cells))
    np.testing.assert_array_equal(read_numbers(table, ["value"])[:, 0], [1234.5, -2, np.nan])


def test_a_mark_that_could_part_thousands_follows_the_other_columns_or_is_refused(tmp_path):
    table = table_of(tmp_path, "count;share\n1.234;0,5\n987;0,25\n")
    assert read_numbers(table, ["count", "share"]).tolist() == [[1234, 0.5], [987, 0.25]]
    with pytest.raises(DataError, match=r"line 2: '1\.234' in column 'count' could be 1\.234 or 1234"):
        read_numbers(table, ["count"])


@pytest.mark.parametrize(
    ("cell", "cause"), [("inf", "not a finite"), ("ca. 3", "not a finite"), ("2,5", "decimal mark")]
)
def test_a_bad_number_is_refused_by_line(tmp_path, cell, cause):
    with pytest.raises(DataError, match=f"line 3: .* {cause}"):
        read_numbers(table_of(tmp_path, f"name;value\na;1.5\nb;{cell}\n"), ["value"])


def test_written_text_is_no_formula_and_numbers_stay_numbers():
    text = csv_text(pd.DataFrame({"=name": ["=1+1", "@x", "a;=b", "-2.5", -3, "well-made"]}))
    assert text.split() == ["'=name", "'=1+1", "'@x", "a;'=b", "-2.5", "-3", "well-made"]


@pytest.mark.parametrize(
    ("saved_as", "named"), [("cp1252", None), ("utf-16", None), ("utf-8", None), ("cp850", "cp850")]
)
def test_encodings(tmp_path, saved_as, named):
    texts = ["où est l'hôtel", "£5 au café", "déjà vu"]
    (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"{text},1\n" for text in texts), saved_as)
    assert read_table(tmp_path / "t.csv", (), TableOptions(named)).text("text").tolist() == texts


@pytest.mark.parametrize(
    ("top", "names"),
    [
        ("Price,Close,Volume\nTicker,ZZ,ZZ\nDate,,\n", ["Date", "Close", "Volume"]),
        ("Price,Close,Close\nTicker,AA,ZZ\nDate,,\n", ["Date", "Close AA", "Close ZZ"]),
        ("day,wind,rain\n,m/s,mm\n", ["day", "wind", "rain"]),
        (",Oslo,Rome\nday,rain,rain\n", ["day", "Oslo", "Rome"]),
        ("# exported, with care, today\n# by me\nday,a,b\n", ["day", "a", "b"]),
        ('"a","b"\n', ["1", "a", "b"]),
        ("", ["1", "2", "3"]),
    ],
)
def test_headers_of_several_rows_or_none_and_notes_below(tmp_path, top, names):
    table = table_of(tmp_path, top + "".join(f"2020-01-0{n},{n}.5,7\n" for n in range(1, 9)) + "Source: ours\n")
    assert table.names == names and table.text(names[1]).tolist() == [f"{n}.5" for n in range(1, 9)]


def test_columns_parted_by_spaces(tmp_path):
    table = table_of(tmp_path, "  1   0.5  -3 \n 10  11.5   4 \n  2   1.5   5 \n", "t.txt")
    assert read_numbers(table, table.names).tolist() == [[1, 0.5, -3], [10, 11.5, 4], [2, 1.5, 5]]


def test_typed_formats_and_frames_keep_their_values(tmp_path):
    frame = pd.DataFrame({"name": ["NA", "bob", None], "score": [1.234, None, 3]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl.gz", orient="records", lines=True)
    frame.to_json(tmp_path / "t.json", orient="records")
    for source in (*tmp_path.iterdir(), InMemory("a frame", frame.set_index("name"))):
        table = read_table(source)
        assert table.text("name").tolist() == ["NA", "bob", ""]
        np.testing.assert_array_equal(read_numbers(table, ["score"])[:, 0], [1.234, np.nan, 3])
    with pytest.raises(DataError, match="line 2: this is not JSON"):
        table_of(tmp_path, '{"a": 1}\n{"a": \n', "t.jsonl")
    with pytest.raises(DataError, match="is damaged"):
        table_of(tmp_path, CLEAN, "t.parquet")


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    book = openpyxl.Workbook()
    for sheet, rows in ((book.active, 2), (book.create_sheet("Old"), 9)):
        for row in [["name", "score"], *[["ann", 1]] * rows]:
            sheet.append(row)
    book["Old"].sheet_state = "hidden"
    book.save(tmp_path / "book.xlsx")
    assert [len(read_table(tmp_path / "book.xlsx", (), TableOptions(sheet=name))) for name in (None, "old")] == [2, 9]


def test_options_settle_a_mark_and_a_code(tmp_path):
    def numbers(cells, **options):
        (tmp_path / "t.tsv").write_text("name\tvalue\n" + "".join(f"row\t{cell}\n" for cell in cells))
        return read_numbers(read_table(tmp_path / "t.tsv", (), TableOptions(**options)), ["value"])[:, 0].tolist()

    with pytest.raises(DataError, match="--decimal"):
        numbers(["1.070", "930"])
    assert [numbers(["1.070", "930"], decimal=mark)[0] for mark in ".,"] == [1.07, 1070]
    with pytest.raises(DataError, match=r"line 8: -999 .* --missing -999"):
        numbers([*range(6), -999])
    np.testing.assert_array_equal(numbers([1, "-999.0", "n.d."], missing=("-999", "n.d.")), [1, np.nan, np.nan])
    assert numbers([*range(6), -999], missing=("none",))[-1] == -999
    assert numbers(range(-100, 100))[0] == -100
    assert numbers(["-$2.00", "($3.50)", "$1,200.00", "21.5 °C"]) == [-2, -3.5, 1200, 21.5]


def test_cells_of_several_lines_keep_the_later_lines_right(tmp_path):
    table = table_of(tmp_path, 'text,label\n"one\n\ntwo, three",a\nfour\0five,b\n')
    assert table.lines == [2, 5] and table.text("text").tolist() == ["one\n\ntwo, three", "four\0five"]


DAYS = "".join(f"2024-01-{day:02},{day % 7 + 10.5}\n" for day in range(1, 29))


@pytest.mark.parametrize(
    "content",
    [
        "Station,Oslo\nLatitude,59.9\nElevation,94\n\ndate,heat\n" + DAYS,
        "latitude,longitude,elevation,zone\n52.5,13.4,38.0,GMT\n\ndate,heat\n" + DAYS,
        "TOA5,1234\ndate,heat\nTS,Deg C\n" + DAYS,
        "# Made by a logger\n# date,heat\n" + DAYS,
        "date,heat\n" + DAYS + "Average,13.5\nMax,16.5\nTotal,378\n",
    ],
)
def test_what_describes_a_table_or_sums_it_up_is_no_part_of_it(tmp_path, content):
    table = table_of(tmp_path, content)
    assert table.names == ["date", "heat"]
    assert table.cells.to_csv(index=False, header=False, lineterminator="\n") == DAYS


def test_a_first_text_that_starts_with_a_hash_is_kept(tmp_path):
    table = table_of(tmp_path, "# great day,yes\n" + "".join(f"bad {n},no\ngood {n},yes\n" for n in range(3)))
    assert table.cells.iloc[0].tolist() == ["# great day", "yes"]


@pytest.mark.parametrize("codes", [[-99], [-99.9], [-9999, -8888, -8888], [9999, -9999], [9.96921e36], [-3.4028235e38]])
def test_every_code_for_a_missing_value_is_asked_about(codes):
    data, named = InMemory("the data", pd.DataFrame({"heat": [*range(10, 30), *codes]})), ()
    for _ in {*codes}:
        with pytest.raises(DataError, match="lies far") as asked:
            read_numbers(read_table(data, options=TableOptions(missing=named)), ["heat"])
        named += (str(asked.value).split("--missing ")[1].removesuffix(". If not, add "),)
    values = read_numbers(read_table(data, options=TableOptions(missing=named)), ["heat"])[:, 0]
    np.testing.assert_array_equal(values, [*range(10, 30), *[np.nan] * len(codes)])


def test_a_code_stands_out_among_few_levels_and_a_price_does_not(tmp_path):
    with pytest.raises(DataError, match="--missing -999"):
        read_numbers(table_of(tmp_path, "stars\n1\n2\n-999\n3\n"), ["stars"])
    assert read_numbers(table_of(tmp_path, "price\n499\n999\n999\n"), ["price"]).sum() == 2497


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_json_as_pandas_writes_it(tmp_path, orient, indent):
    frame = pd.DataFrame({"name": ["ann", "bob", "cy"], "score": [1, 2, 3]})
    table = table_of(tmp_path, frame.to_json(orient=orient, indent=indent), "table.json")
    assert [table.text(name).tolist() for name in frame] == [["ann", "bob", "cy"], ["1", "2", "3"]]


def test_durations_are_read_as_seconds():
    frame = pd.DataFrame({"wait": pd.to_timedelta([1, 2], "h")}, pd.to_timedelta([0, 1], "min"))
    assert read_numbers(read_table(InMemory("the data", frame)), ["time", "wait"]).tolist() == [[0, 3600], [60, 7200]]


def test_json_with_a_list_for_each_column_and_json_lines_with_one_row(tmp_path):
    assert table_of(tmp_path, '{"text": ["a", "b"], "y": [1, 0]}', "table.json").text("text").tolist() == ["a", "b"]
    assert table_of(tmp_path, '{"text": "a", "spans": [{"at": 1}]}', "table.jsonl").names == ["text", "spans"]


def test_marks_after_an_empty_line_are_no_header(tmp_path):
    table = table_of(tmp_path, "x,y\n1,2\n\nM,M\n" + "3,4\n5,6\n" * 9)
    assert (table.names, len(table)) == (["x", "y"], 20)
