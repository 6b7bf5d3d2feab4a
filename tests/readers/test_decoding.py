import bz2
import gzip
import io
import lzma
import sys
import tracemalloc
import zipfile

import pytest
from xopen import xopen

from tests.readers.reading import records, save, text
from tetherlm.errors import InputError
from tetherlm.readers import open_input
from tetherlm.readers.streams import CHUNK_BYTES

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


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz", "zst"])
def test_the_content_says_how_a_file_is_compressed_and_its_name_does_not(tmp_path, ending):
    with xopen(tmp_path / f"packed.{ending}", "wb", threads=0) as packed:
        packed.write(CLEAN.encode())
    assert text(tmp_path, (tmp_path / f"packed.{ending}").read_bytes()) == CLEAN
    with pytest.raises(InputError, match="damaged or unfinished compressed file"):
        text(tmp_path, (tmp_path / f"packed.{ending}").read_bytes()[:-6])
    with open_input(save(tmp_path, CLEAN, f"plain.{ending}")) as opened:
        assert "".join(opened.text()) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_or_line_end_may_lie_across_the_edge_of_a_chunk(tmp_path, encoding, shift):
    original = "a" * shift + "猫🐈 a\r\n" * (CHUNK_BYTES // 5)
    assert text(tmp_path, original.encode(encoding)) == original.replace("\r", "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_table_of_digits_and_punctuation_is_text(tmp_path, encoding):
    original = '"1+7=?",{8}\n"$%&|#",[9]\n' * 50
    assert text(tmp_path, original.encode(encoding)) == original


@pytest.mark.parametrize(
    ("original", "encoding"),
    [
        ("Il était une fois, à Paris, un café.\n", "cp1252"),
        ("Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива.\n" * 3, "cp1251"),
        ("吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n" * 3, "shift_jis"),
        ("どこで生れたか", "shift_jis"),  # These bytes are also UTF-16, for other characters.
        ("学而时习之，不亦说乎？有朋自远方来，不亦乐乎？这是一个简单的问题。\n" * 3, "gbk"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, original, encoding):
    with pytest.raises(InputError, match=r"line 1: .*not UTF-8 text.*--encoding"):
        text(tmp_path, original.encode(encoding))
    assert text(tmp_path, original.encode(encoding), encoding) == original


def test_a_bad_byte_far_into_the_file_is_named_by_line(tmp_path):
    with pytest.raises(InputError, match=r"line 100001: the bytes after 'un caf' are not UTF-8"):
        text(tmp_path, b"plain\r\n" * 100_000 + "un café noir\n".encode("cp1252"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("猫".encode() * 9 + b"\ncaf\xe9 noir\n", "line 2.*damaged"),
        ("猫猫".encode()[:-1], "after '猫'.*cut short"),
        # With no time in them, since these bytes name the test and every worker must see the same name.
        (gzip.compress(gzip.compress(b"text", mtime=0), mtime=0), "compressed twice"),
        (b"\x7fELF\x02\x01\x00\x00\xc8\x01\x00", "binary"),
        (b"question,answer\na,1" + bytes(4096), "line 2: the bytes after 'a,1'.*damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: repr(value[:20]),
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


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_an_encoding_meant_for_another_file(tmp_path, saved_as):
    assert text(tmp_path, CLEAN.encode(saved_as), "cp1252") == CLEAN


@pytest.mark.parametrize("saved_as", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark_is_named_with_its_byte_order(tmp_path, saved_as):
    coloured = "\x1b[31mred\x1b[0m\n" * 9
    assert text(tmp_path, coloured.encode(saved_as), saved_as) == coloured
    for encoding in None, "utf-16":
        with pytest.raises(InputError, match="--encoding"):
            text(tmp_path, coloured.encode(saved_as), encoding)


def test_the_given_encoding_holds_for_text_that_is_also_valid_utf_8(tmp_path):
    assert text(tmp_path, "模式\n".encode("gbk"), "gbk") == "模式\n"


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.parametrize("declared", ["utf-16", "utf-16-le", "utf-32", "gbk"])
def test_an_encoding_that_the_text_mentions_is_only_text(tmp_path, declared, encoding):
    for padding in range(4):
        original = f'<meta charset="{declared}">' + " " * padding
        assert text(tmp_path, original, encoding) == original


def test_the_first_accent_may_come_far_into_the_file(tmp_path):
    original = "plain\n" * 100_000 + "un café noir\n"
    assert text(tmp_path, original.encode("cp1252"), "cp1252") == original


def test_joined_files_of_lines_lose_their_marks(tmp_path):
    joined = "one\n".encode("utf-8-sig") + "\n".encode("utf-8-sig") + "two\n".encode("utf-8-sig")
    assert records(tmp_path, joined) == [{"prompt": "one"}, {"prompt": "two"}]


@pytest.mark.parametrize("encoding", ["utf8x", "hex"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match=f"as '{encoding}'.*--encoding cp1252"):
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


def test_one_huge_line_streams_in_small_chunks(tmp_path, tmp_path_factory):
    path = save(tmp_path, gzip.compress(b"a" * 2**20) * 64)
    text(tmp_path_factory.mktemp("first"), "a")  # The first file also loads chardet's tables.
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
    path.write_bytes(path.read_bytes() + gzip.compress(b"a" * 2**20) * 4000)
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
