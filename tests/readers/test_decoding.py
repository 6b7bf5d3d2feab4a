import bz2
import gzip
import io
import lzma
import re
import sys
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.readers.reading import records, save, text
from tetherlm.errors import InputError
from tetherlm.readers import open_input
from tetherlm.readers.decoding import decode
from tetherlm.readers.unpacking import CHUNK_BYTES

CLEAN = "Un café, s’il vous plaît.\n吾輩は猫 🐈\n\nlast\u2028line\n"
SAVED_AS = {
    "utf-8": str.encode,
    "mark": lambda clean: clean.encode("utf-8-sig"),
    "utf-16": lambda clean: clean.encode("utf-16"),
    "utf-16-be with a mark": lambda clean: ("\ufeff" + clean).encode("utf-16-be"),
    "utf-16-le with no mark": lambda clean: clean.encode("utf-16-le"),
    "utf-16-be with no mark": lambda clean: clean.encode("utf-16-be"),
    "utf-32": lambda clean: clean.encode("utf-32"),
    "crlf": lambda clean: clean.replace("\n", "\r\n").encode(),
    "cr": lambda clean: clean.replace("\n", "\r").encode(),
    "gzip": lambda clean: gzip.compress(clean.encode()),
    "joined gzip": lambda clean: gzip.compress(clean.encode()[:7]) + gzip.compress(clean.encode()[7:]),
    "bzip2": lambda clean: bz2.compress(clean.encode()),
    "xz": lambda clean: lzma.compress(clean.encode()),
    "all at once": lambda clean: gzip.compress(clean.replace("\n", "\r\n").encode("utf-16")),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_clean_text(tmp_path, form):
    assert text(tmp_path, SAVED_AS[form](CLEAN)) == CLEAN


@given(st.text(st.sampled_from("a\r\né猫🐈")), st.sampled_from(["utf-8-sig", "utf-16"]), st.integers(1, 5))
def test_chunk_edges_never_change_the_text(original, encoding, size):
    data = original.encode(encoding)
    chunks = [data[:4], *(data[start : start + size] for start in range(4, len(data), size))]
    assert "".join(decode(chunks, "file", None)) == io.TextIOWrapper(io.BytesIO(data), encoding).read()


@pytest.mark.parametrize(
    ("original", "encoding"),
    [
        ("Il était une fois, à Paris, un café.\n", "cp1252"),
        ("Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива.\n" * 3, "cp1251"),
        ("吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n" * 3, "shift_jis"),
        ("吾輩は猫である。\n", "iso2022_jp"),
        ("学而时习之，不亦说乎？有朋自远方来，不亦乐乎？这是一个简单的问题。\n" * 3, "gbk"),
    ],
)
def test_another_encoding_is_named_and_that_name_reads_it(tmp_path, original, encoding):
    with pytest.raises(InputError) as refusal:
        text(tmp_path, original.encode(encoding))
    suggested = re.search(r"--encoding (\w+)", str(refusal.value))[1]
    assert text(tmp_path, original.encode(encoding), suggested) == original


def test_a_bad_byte_far_into_the_file_is_named_by_line(tmp_path):
    with pytest.raises(InputError, match=r"line 100001: byte 0xe9 is not UTF-8.*'un café noir'"):
        text(tmp_path, b"plain\r\n" * 100_000 + "un café noir\n".encode("cp1252"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("猫".encode() * 9 + b"\ncaf\xe9 noir\n", "line 2.*mixes encodings"),
        ("猫猫".encode()[:-1], "ends in the middle of a character"),
        # With no time in them, since these bytes name the test and every worker must see the same name.
        (gzip.compress(CLEAN.encode() * 50, mtime=0)[:-12], "damaged or unfinished gzip"),
        (gzip.compress(gzip.compress(b"text", mtime=0), mtime=0), "compressed twice"),
        (b"\x7fELF\x02\x01\x00\x00\xc8\x01", "binary file"),
        (b"question,answer\na,1" + bytes(4096), "line 2: a run of zero bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        text(tmp_path, data)


def test_a_workbook_is_named(tmp_path):
    workbook = io.BytesIO()
    with zipfile.ZipFile(workbook, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(InputError, match=r"Excel.*CSV"):
        text(tmp_path, workbook.getvalue())


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_an_encoding_meant_for_another_file_does_not_garble_unicode(tmp_path, saved_as):
    assert text(tmp_path, CLEAN.encode(saved_as), "cp1252") == CLEAN


@pytest.mark.parametrize("saved_as", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_far_into_the_file(tmp_path, saved_as):
    original = "plain\n" * 100_000 + "un café noir\n"
    assert text(tmp_path, original.encode(saved_as), "cp1252")[-20:] == original[-20:]


def test_a_file_that_starts_in_the_given_encoding_stays_in_it():
    assert "".join(decode([b"caf\xe9 ", b"\xc3\xa9"], "file", "cp1252")) == "café Ã©"


def test_joined_files_of_lines_lose_their_marks(tmp_path):
    joined = "one\n".encode("utf-8-sig") + "\n".encode("utf-8-sig") + "two\n".encode("utf-8-sig")
    assert records(tmp_path, joined) == [{"prompt": "one"}, {"prompt": "two"}]


@pytest.mark.parametrize("encoding", ["utf8x", "hex", ""])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match="no text encoding"):
        text(tmp_path, "abc", encoding)


@pytest.mark.parametrize(
    "original", ["some text\0 and some more.\n", "Is it so\0\nor is it not?\n", "Is it so?\n\0Or not?\n"]
)
@pytest.mark.parametrize("start", ["", " "])
def test_a_stray_zero_byte_does_not_make_utf_16(tmp_path, start, original):
    assert text(tmp_path, start + original) == start + original


def test_standard_input_may_be_compressed(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(b'{"prompt": "a"}\n'))))
    with open_input("-") as opened:
        assert list(opened.records()) == [("standard input, line 1", {"prompt": "a"})]


def test_one_huge_line_streams_in_small_chunks(tmp_path):
    path = save(tmp_path, gzip.compress(b"a" * 2**20) * 64)
    tracemalloc.start()
    with open_input(path) as opened:
        assert not opened.holds_records
        sizes = [len(chunk) for chunk in opened.text()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sum(sizes), max(sizes), opened.bytes_read) == (2**26, CHUNK_BYTES, path.stat().st_size)
    assert peak < 2**23


@pytest.mark.parametrize("opening", ["", '{"prompt": "', '["', "prompt,answer\n"])
def test_an_endless_record_is_refused_soon_after_the_limit(tmp_path, opening):
    path = save(tmp_path, gzip.compress(f'{opening}a",\n"'.encode() if opening == '["' else opening.encode()))
    path.write_bytes(path.read_bytes() + gzip.compress(b"a" * 2**20) * 1000)
    with open_input(path) as opened, pytest.raises(InputError, match=r"line \d.*limit of 16 MiB"):
        list(opened.records())
    assert opened.bytes_read < path.stat().st_size / 3


def test_plain_text_gives_a_prompt_a_line(tmp_path):
    found = records(tmp_path, 'What is 2+2? \r\n\r\n  indented\u2028too\n"Hello," she said\n\x1a')
    assert [record["prompt"] for record in found] == [
        "What is 2+2?",
        "  indented\u2028too",
        '"Hello," she said',
    ]
