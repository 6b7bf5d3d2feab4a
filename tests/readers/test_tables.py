import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.readers.reading import holds_records, located, records
from tetherlm.errors import InputError
from tetherlm.readers import open_input

TABLE = [["prompt", "answer"], ['Say "café", twice', "007"], ["Two\nlines; one cell", "1,234.50"]]
ROWS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]


def written(table, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(table)
    return file.getvalue()


SAVED_AS = {
    "commas": written(TABLE),
    "semicolons": written(TABLE, delimiter=";"),
    "pipes": written(TABLE, delimiter="|"),
    "Excel's Unicode text": written(TABLE, delimiter="\t").encode("utf-16"),
    "a mark before a quote": written(TABLE, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "a separator line": "sep=;\n" + written(TABLE, delimiter=";"),
    "a title": "Prompts, third draft\n\n" + written(TABLE),
    "a padded title": written([["Prompt", ""], ["", ""], *TABLE]),
    "a title that is a usual name": "Questions\n" + written(TABLE, delimiter=";"),
    "blank rows": written([TABLE[0], [], TABLE[1], ["", " "], TABLE[2], ["", ""]]),
    "spaces around names": written([[" prompt ", " answer\xa0"], *TABLE[1:]]),
    "spaces after commas": 'prompt, answer\n"Say ""café"", twice", 007\n"Two\nlines; one cell", "1,234.50"\n',
    "spaces after commas, but not before quotes": (
        'prompt, answer\n"Say ""café"", twice", 007\n"Two\nlines; one cell","1,234.50"\n'
    ),
    "empty columns": written([["", *row, "", ""] for row in TABLE]),
    "two files joined": written(TABLE[:2]) + "\ufeff" + written([TABLE[0], TABLE[2]]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_records(tmp_path, form):
    assert holds_records(tmp_path, SAVED_AS[form])
    assert records(tmp_path, SAVED_AS[form]) == ROWS


CELLS = st.text(st.sampled_from('ab1é,;\t|"\n '), max_size=8).map(lambda cell: f"x{cell}")


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_it_reads_what_the_csv_module_wrote(tmp_path, rows, separator, quoting):
    content = written([("Question", "notes"), *rows], delimiter=separator, quoting=quoting)
    try:
        found = records(tmp_path, content)
    except InputError as error:
        assert "also a whole row" in str(error) and separator in "\t|" and quoting == csv.QUOTE_MINIMAL
    else:
        assert found == [{"Question": first, "notes": second} for first, second in rows]


def test_a_row_is_located_by_the_line_where_it_starts(tmp_path):
    content = "A title\n" + written([TABLE[0], TABLE[2], [], TABLE[1]])
    assert [place for place, _ in located(tmp_path, content)] == ["line 3", "line 6"]


def test_quotes_in_unquoted_tsv_are_text(tmp_path):
    assert records(tmp_path, 'prompt\tanswer\n"Hi" she said\t5"\n') == [
        {"prompt": '"Hi" she said', "answer": '5"'}
    ]


@pytest.mark.parametrize(
    "rows", ['"Hi she said\t1\nb\t2\nA nail of 5"\t3\n', 'a\t"1\n\nb\t5"\n', '"Hi she said\t1\nb\t2\n']
)
def test_a_stray_quotation_mark_never_joins_rows_of_a_tsv(tmp_path, rows):
    with pytest.raises(InputError, match=r"line 3: .*quotation mark"):
        records(tmp_path, "prompt\tanswer\nfirst\t0\n" + rows)


@pytest.mark.parametrize(
    ("header", "cell"), [("prompt\tanswer", "def f():\n\treturn 1"), ('"prompt"\t"answer"', "1\nb\t5")]
)
def test_a_quoted_cell_of_a_tsv_may_hold_lines_with_tabs(tmp_path, header, cell):
    assert records(tmp_path, f'{header}\na\t"{cell}"\n') == [{"prompt": "a", "answer": cell}]


@pytest.mark.parametrize("header", ["prompt\n", "Third draft\n\nprompt\n", ""])
def test_a_lone_column_from_a_spreadsheet(tmp_path, header):
    found = records(tmp_path, header + 'What is 2+2?\n"Say ""hi"", twice"\n"Two\nlines"\n')
    assert found == [{"prompt": "What is 2+2?"}, {"prompt": 'Say "hi", twice'}, {"prompt": "Two\nlines"}]


def test_a_lone_column_may_hold_bare_commas(tmp_path):
    assert records(tmp_path, "prompt\n1,2,3\n4,5,6\n") == [{"prompt": "1,2,3"}, {"prompt": "4,5,6"}]


def test_unusual_names_are_a_header(tmp_path):
    assert records(tmp_path, "Titel\nFrage;Lösung\nWie viel?;1,5\n") == [
        {"Frage": "Wie viel?", "Lösung": "1,5"}
    ]
    assert records(tmp_path, "Frage\nWie viel?\n", columns=["frage"]) == [{"Frage": "Wie viel?"}]


def test_a_last_row_of_totals_is_pointed_out(tmp_path, caplog):
    records(tmp_path, "prompt,answer\nTotal,1\nTotal of 1 and 2?,3\n")
    assert not caplog.text
    records(tmp_path, "prompt,answer\na,1\nTotal,1\n")
    assert "line 3 looks like a row of totals" in caplog.text


def test_a_row_may_leave_out_its_last_notes(tmp_path):
    assert records(tmp_path, "prompt,answer,notes\na,1\n") == [{"prompt": "a", "answer": "1", "notes": ""}]


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(tmp_path):
    assert records(tmp_path, written([TABLE[0], ["a\n" * 200_000, "1"]]))[0]["prompt"] == "a\n" * 200_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,answer\na,1\nb, then c,2\n", "line 3: the header has 2 columns, but this row has 3"),
        ("prompt,answer,\na, then b,2\n", "line 2: the header has 2 columns, but this row has 3"),
        (
            "prompt,answer\nfirst half\nsecond half,2\n",
            "line 2: the header has 2 columns, but this row has 1",
        ),
        ("Draft\nprompt,answer\nb, then c,2\n", "line 3: the header has 2 columns, but this row has 3"),
        ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: a quotation mark is never closed"),
        ('prompt,answer\n"a" b,1\n', "line 2: a quotation mark closes in the middle"),
        ("prompt,answer,prompt\na,1,b\n", "line 1: 2 columns are named 'prompt'"),
        ("What is 2+2?,4\nWhat is 3+3?,6\n", "line 1: this looks like a table with no header"),
        ("What is 2+2?\t4\nWhat is 3+3?\t6\n", "line 1: this looks like a table with no header"),
        ("```csv\nprompt,answer\na,1\n```\n", "line 4: .*Markdown fence"),
        ("<!DOCTYPE html>\n<html>Not found</html>\n", "HTML"),
    ],
)
def test_a_bad_table_is_refused_by_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        records(tmp_path, content)


@pytest.mark.parametrize(
    "prose",
    [
        "Speak, speak.\nResolved, resolved.\nAway, away!\n",
        "Smith, John\nDoe, Jane\nRoe, Richard\n",
        "emma\nolivia\nava\n",
        "Add 1,000 and 5\nAdd 2,000 and 7\n",
        "Sort 3,1,2,9\nSort 5,4,6,0\n",
        "To be, or not, question, that is\nwhether it is nobler\nin the mind\n",
        "Question\nWhat is love?".replace("\n", "\n\n"),
        "\tAn indented line\n\tand another\n",
        "[Enter Hamlet]\nWho is there?\n",
        "{name} went home\n[1] A footnote\n",
        '"Yes," he said.\n"No," she said.\n',
    ],
)
def test_prose_is_not_a_table(tmp_path, prose):
    assert not holds_records(tmp_path, prose)
    assert [record["prompt"] for record in records(tmp_path, prose)] == list(filter(None, prose.split("\n")))


def test_a_play_set_out_with_tabs_is_text(tmp_path):
    assert not holds_records(tmp_path, "BERNARDO\tWho's there?\nFRANCISCO\tNay, answer me.\n")


def test_no_stretch_of_real_prose_is_taken_for_records(tmp_path, public_data):
    for path in public_data.glob("*.txt"):
        with open_input(path) as opened:
            assert not opened.holds_records
            lines = "".join(opened.text()).split("\n")
        assert lines == path.read_text(encoding="utf-8").split("\n")
        for start in range(0, len(lines), len(lines) // 100):
            assert not holds_records(tmp_path, "\n".join(lines[start : start + 2 + start % 30]))
