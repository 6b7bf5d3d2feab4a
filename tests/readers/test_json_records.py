import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.readers.reading import holds_records, located, records
from tetherlm.errors import InputError
from tetherlm.readers.json_records import json_records
from tetherlm.readers.names import ANY_PROMPT_NAME

ROWS = [{"prompt": "Un café 🐈?", "answer": "007"}, {"prompt": "a\nb\u2028c", "answer": 4}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CHAT = [{"content": "Hi", "role": "user"}, {"content": "Hello", "role": "assistant"}]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "\n\n  " + "\r\n \r\n".join(LINES) + "\n\n",
        "".join(f"\ufeff{line}\n" for line in LINES),
        ",\n".join(LINES) + ",\n",
        "".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps(ROWS),
        json.dumps(ROWS, indent="\t"),
        json.dumps({"version": 1, "data": ROWS}),
    ],
)
def test_every_layout_gives_the_same_records(tmp_path, content):
    assert holds_records(tmp_path, content)
    assert records(tmp_path, content) == ROWS


@pytest.mark.parametrize("content", ['["a", "b\\nc"]', '"a"\n"b\\nc"\n', '{"prompts": ["a", "b\\nc"]}'])
def test_strings_are_prompts(tmp_path, content):
    assert records(tmp_path, content) == [{"prompt": "a"}, {"prompt": "b\nc"}]


@pytest.mark.parametrize("content", [f"{json.dumps(CHAT)}\n" * 2, json.dumps([CHAT, CHAT])])
def test_message_lists_are_conversations(tmp_path, content):
    assert records(tmp_path, content) == [{"messages": CHAT}] * 2


@pytest.mark.parametrize("row", [{"messages": CHAT}, {"task": "a", "tests": [{"text": "b"}]}])
def test_a_lone_record_is_not_taken_for_a_wrapper(tmp_path, row):
    assert records(tmp_path, json.dumps(row), columns=["task"]) == [row]


def test_locations_are_lines_and_within_one_line_items(tmp_path):
    def places(content):
        return [place for place, _ in located(tmp_path, content)]

    assert places("\n" + "\n\n".join(LINES)) == ["line 2", "line 4"]
    assert places(json.dumps(ROWS, indent=1)) == ["line 2", "line 6"]
    assert places(json.dumps(ROWS)) == ["line 1, item 1", "line 1, item 2"]
    assert places(f"{LINES[0]}\n" * 20_000)[-1] == "line 20000"


def test_a_data_frames_nan_is_a_missing_value(tmp_path):
    assert records(tmp_path, '{"prompt": "a", "answer": NaN}') == [{"prompt": "a", "answer": None}]


@given(st.lists(VALUES, min_size=1, max_size=4), st.booleans(), st.sampled_from([None, 1]), st.integers(1, 9))
def test_any_chunking_reads_what_json_wrote(values, as_array, indent, size):
    rows = [{"prompt": value} for value in values]
    content = "\n".join(json.dumps(value, indent=indent) for value in ([rows] if as_array else rows))
    chunks = (content[start : start + size] for start in range(0, len(content), size))
    assert [record for _, record in json_records(chunks, "file", ANY_PROMPT_NAME)] == rows


@pytest.mark.parametrize(
    ("second_line", "cause"),
    [
        ('{"prompt": "a"', "not valid JSON"),
        ('{"prompt": "a', "line break or tab inside a string"),
        ("{'prompt': 'a'}", "double quotes"),
        ('{"prompt": "\\d"}', "backslash"),
        ("// a note", "no comments"),
        ('{"prompt": "a", "answer": 007}', "starts with 0 in quotes"),
        ("42", "42 is not a record"),
        ('["a", "b"]', "values with no names"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        ('{"prompt": "\\ud83d"}', "half of a character"),
        ('{"id": ' + "9" * 5000 + "}", "thousands of digits"),
        ('{"a": ' + "[" * 64 + "]" * 64 + "}", "64 levels"),
        ('{"a": ' + "[" * 100_000, "64 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, second_line, cause):
    with pytest.raises(InputError, match=f"data, line 2: .*{cause}"):
        records(tmp_path, f"{LINES[0]}\n{second_line}\n{LINES[1]}\n")


@pytest.mark.parametrize(
    "content",
    [
        "Exported today\n" + "\n".join(LINES),
        "# a note\n" + json.dumps(ROWS, indent=1),
        "```json\n" + json.dumps(ROWS, indent=1) + "\n```",
        "\n".join(map(repr, ROWS)),
        repr(["a", "b"]),
        json.dumps(ROWS)[:-1],
    ],
)
def test_nearly_json_is_refused_and_not_read_as_lines(tmp_path, content):
    with pytest.raises(InputError, match="line 1"):
        records(tmp_path, content)


@pytest.mark.parametrize("column", [["a", "b"], {"0": "a", "1": "b"}])
def test_a_table_saved_by_columns_is_told_how_to_save_rows(tmp_path, column):
    with pytest.raises(InputError, match=r"whole columns, \['question', 'answer'\].*orient='records'"):
        records(tmp_path, json.dumps({"question": column, "answer": column}))


def test_records_at_the_limits_are_read(tmp_path):
    deep = '{"prompt": ' + "[" * 63 + "]" * 63 + "}"
    assert records(tmp_path, deep) == [json.loads(deep)]
    assert len(records(tmp_path, json.dumps({"prompt": "a" * (2**24 - 14)}))[0]["prompt"]) == 2**24 - 14
