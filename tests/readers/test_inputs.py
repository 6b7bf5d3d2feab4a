import contextlib
import datetime
import decimal
import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.readers.reading import located, records, save
from tetherlm.errors import InputError
from tetherlm.readers import expand_paths, open_input, python_records, read_toml

ROWS = [{"prompt": [{"role": "user", "content": f"Row {row}"}], "meta": {"id": row}} for row in range(7)]
FRAGMENTS = st.sampled_from(
    [
        *'{}[]",;\t|\n\r\\:=#. \0\ufeff\uffff',
        "prompt",
        "answer",
        '"prompt"',
        '"role"',
        '"content"',
        "1",
        "é",
        "null",
    ]
)


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=3)
    return file.getvalue()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_gives_nested_records_across_row_groups(tmp_path, pack):
    path = save(tmp_path, pack(parquet(ROWS)), "named.csv")
    with open_input(path) as opened:
        assert opened.holds_records
        assert list(opened.records()) == [(f"{path}, row {row + 1}", ROWS[row]) for row in range(7)]
        assert opened.bytes_read == path.stat().st_size


def test_parquets_own_types_become_text(tmp_path):
    row = {"day": datetime.date(2024, 1, 2), "price": decimal.Decimal("1.50"), "raw": "é".encode()}
    assert located(tmp_path, parquet([row])) == [
        ("row 1", {"day": "2024-01-02", "price": "1.50", "raw": "é"})
    ]


def test_parquets_nanoseconds_are_read_without_pandas(tmp_path):
    moment = pyarrow.timestamp("ns", "+01:00")
    columns = {
        "at": pyarrow.array([1_000_000_001], moment),
        "log": pyarrow.array([[{"at": -1}]], pyarrow.list_(pyarrow.struct({"at": moment}))),
        "named": pyarrow.array([[("start", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.time64("ns"))),
        "took": pyarrow.array([2_000_000_005], pyarrow.duration("ns")),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "data")
    # pyarrow looks for pandas only once, so hiding it takes a new process.
    script = """
import json, sys
class NoPandas:
    def find_spec(self, name, *rest):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
from tetherlm.readers import open_input
with open_input(sys.argv[1]) as opened:
    print(json.dumps(next(opened.records())[1]))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path / "data"])) == {
        "at": "1970-01-01T01:00:01.000000001+01:00",
        "log": [{"at": "1970-01-01T00:59:59.999999999+01:00"}],
        "named": [["start", "00:00:00.000000001"]],
        "took": "0:00:02.000000005",
    }


def test_parquet_is_refused_when_cut_short_or_wanted_as_text(tmp_path):
    with pytest.raises(InputError, match="damaged or unfinished Parquet"):
        records(tmp_path, parquet(ROWS)[:-20])
    with open_input(save(tmp_path, parquet(ROWS))) as opened, pytest.raises(InputError, match="not text"):
        opened.text()


def read_or_refuse(folder, content, encoding=None):
    """Anything but records that JSON can hold, or an `InputError` of one printable line, fails the test."""
    try:
        found = records(folder, content, encoding)
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert all(isinstance(record, dict) for record in found)
        json.dumps(found, ensure_ascii=False).encode()


@settings(max_examples=150)
@given(
    st.sampled_from(["", "prompt,answer\n", "prompt\n", '{"a":', '[{"a":1},']),
    st.lists(FRAGMENTS, max_size=30),
)
def test_any_text_gives_records_or_our_error(tmp_path, opening, fragments):
    read_or_refuse(tmp_path, opening + "".join(fragments))


@given(
    st.sampled_from([b"", b"\xff\xfe", b"\x1f\x8b\x08", b"PAR1\x15", b"\xfd7zXZ\0", b"BZh91AY&SY"]),
    st.binary(max_size=60),
    st.sampled_from([None, "utf-16", "cp1252", "shift_jis"]),
)
def test_any_bytes_give_records_or_our_error(tmp_path, opening, data, encoding):
    read_or_refuse(tmp_path, opening + data, encoding)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_damaged_parquet_gives_records_or_our_error(tmp_path, place, byte):
    data = bytearray(parquet(ROWS))
    data[int(place * len(data))] = byte
    read_or_refuse(tmp_path, data)


def test_python_rows_of_every_shape():
    rows = [{"prompt": "a", "n": np.int64(3), "pair": (1, np.float32("nan"))}, "b", ROWS[0]["prompt"]]
    assert list(python_records(rows)) == [
        ("list[0]", {"prompt": "a", "n": 3, "pair": [1, None]}),
        ("list[1]", {"prompt": "b"}),
        ("list[2]", {"messages": ROWS[0]["prompt"]}),
    ]


def test_python_rows_are_streamed():
    rows = iter(["a", "b"])
    assert next(python_records(rows))[1] == {"prompt": "a"}
    assert list(rows) == ["b"]


def test_a_dataset_and_a_data_frame_give_their_rows():
    import datasets

    dataset = datasets.Dataset.from_list(ROWS)
    for rows in (dataset, dataset.with_format("numpy"), dataset.to_pandas()):
        assert [record for _, record in python_records(rows)] == ROWS
    with pytest.raises(InputError, match=r"DatasetDict with the keys \['train'\]. Pass one split"):
        list(python_records(datasets.DatasetDict(train=dataset)))


def test_python_rows_that_cannot_be_stored_are_named():
    endless = {}
    endless["self"] = endless
    for rows, message in [
        (["a", {"prompt": "b", "check": len}], r"list\[1\]: column 'check' holds a value of type builtin"),
        ([None], r"list\[0\]: None is not a record"),
        ([endless], "64 levels"),
        ([{"prompt": ["a" * 2**20] * 17}], "16 MiB"),
        ({"a", "b"}, "a set"),
        (7, "holds no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            list(python_records(rows))


def test_folders_are_sorted_and_named_files_keep_their_order(tmp_path):
    for name in ("z.txt", "books/b.txt", "books/a/c.txt", "books/.DS_Store", "books/.git/config"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "books/a/up").symlink_to(tmp_path / "books")
    expected = [str(tmp_path / name) for name in ("z.txt", "books/a/c.txt", "books/b.txt")]
    assert expand_paths([tmp_path / "z.txt", tmp_path / "books", "-"]) == [*expected, "-"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("openai/gsm8k", r"load_dataset\('openai/gsm8k', split='train'\).to_json"),
        ("trian.jsonl", "Did you mean 'train.jsonl'"),
        ("data/other.jsonl", "no file 'data/other.jsonl'. Check the path"),
        ("", "no file ''"),
        ("empty", "holds no files"),
        (
            "s3://key:secret@bucket/file",
            r"^s3://\.\.\. is an address, not a file\. Download the data and pass",
        ),
    ],
)
def test_a_path_that_leads_nowhere_is_explained(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.jsonl").touch()
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match=message):
        expand_paths([name])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_is_read_however_it_was_saved(tmp_path, encoding):
    content = 'beta = 0.1\r\nsystem_prompt = """é\r\nb"""\r\n'.encode(encoding)
    assert read_toml(save(tmp_path, content)) == {"beta": 0.1, "system_prompt": "é\nb"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kl = k3-loss", "not valid TOML: Invalid value .at line 2.*straight quotation marks"),
        ("overwrite = True", "line 2.*overwrite = true"),
        ("beta =\xa00.1", r"The line is 'beta =\\xa00.1'"),
        ("seed = 2", "line 2.*each setting once"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**20, "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_line_is_named_with_its_fix(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        read_toml(save(tmp_path, f"seed = 1\n{line}\n"))


def test_a_config_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 1.*not UTF-8 text. Save it as UTF-8"):
        read_toml(save(tmp_path, 'system_prompt = "Réponds vite"\n'.encode("cp1252")))


@given(st.lists(FRAGMENTS, max_size=20).map("".join).map(str.encode) | st.binary(max_size=30))
def test_any_config_gives_a_dict_or_our_error(tmp_path, data):
    with contextlib.suppress(InputError):
        assert isinstance(read_toml(save(tmp_path, data)), dict)
