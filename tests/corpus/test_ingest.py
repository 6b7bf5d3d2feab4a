import errno
import gzip
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest

from tests.corpus.samples import all_tokens, numbered_records, numbers, random_text, text_of, write_jsonl
from tetherlm.corpus.corpus import is_store, open_corpus
from tetherlm.corpus.ingest import ingest, spool_text
from tetherlm.errors import InputError, StoreError


def python(code, *arguments, **options):
    prelude = "import os, sys\nfrom tetherlm.corpus.ingest import ingest, spool_records\n"
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_files_folders_gzip_and_standard_input(store, tmp_path, monkeypatch):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text("one")
    (tmp_path / "texts/b.gz").write_bytes(gzip.compress("twö".encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"three\r\nfour")))
    assert not is_store(tmp_path / "texts")
    corpus = ingest([tmp_path / "texts", "-"], store, terminator=r"\r\n")
    assert (corpus.kind, corpus.documents, text_of(corpus)) == ("char", 4, "one\ntwö\nthree\nfour\n")
    assert is_store(store)


def test_progress_counts_up_to_the_size_on_disk(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 3_000_000)
    reports = []
    spool_text([tmp_path / "a.txt"] * 2, on_progress=lambda *report: reports.append(report))
    assert reports == sorted(reports) and len(set(reports)) > 3
    assert reports[-1] == (6_000_000, 6_000_000)


def test_a_store_inside_the_ingested_folder_is_not_read_as_text(tmp_path):
    (tmp_path / "a.txt").write_text("one")
    ingest(tmp_path, tmp_path / "store")
    assert text_of(ingest(tmp_path, tmp_path / "store", replace=True)) == "one"


def test_record_files_become_records_unless_a_tokenizer_is_set(store, tmp_path):
    path = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": "a", "answer": "007"}, {"prompt": "b", "answer": 7}]
    )
    (tmp_path / "lines.txt").write_text("c\n")
    with pytest.raises(InputError, match=r"lines\.txt is plain text"):
        ingest([path, tmp_path / "lines.txt"], store)
    with pytest.raises(InputError, match=r"rows\.jsonl holds records"):
        ingest([tmp_path / "lines.txt", path], store)
    ingest([path], store)
    corpus = ingest([tmp_path / "lines.txt"], store, append=True)
    assert list(corpus.records().located().in_order()) == [
        (0, f"{path}, line 1", {"prompt": "a", "answer": "007"}),
        (1, f"{path}, line 2", {"prompt": "b", "answer": 7}),
        (2, f"{tmp_path}/lines.txt, line 1", {"prompt": "c"}),
    ]
    with pytest.raises(InputError, match="holds prompt records, not tokens"):
        ingest(store=store, texts=["a"], append=True)
    with pytest.raises(InputError, match=r"no column 'text'.*tetherlm sft"):
        ingest([path], store, tokenizer="char", replace=True)
    corpus = ingest([write_jsonl(path, [{"text": "ab"}])], store, tokenizer="char", replace=True)
    assert corpus.documents == 1 and len(corpus) == 3
    with pytest.raises(InputError, match="not prompt records"):
        corpus.records()


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_each_records_text_is_a_document(kind, tmp_path):
    rows = pyarrow.Table.from_pylist([{"id": 1, "Text": 'one, "two"\n3'}, {"id": 2, "Text": "four" * 50000}])
    write = {
        "jsonl": lambda rows, path: write_jsonl(path, rows.to_pylist()),
        "csv": pyarrow.csv.write_csv,
        "parquet": pyarrow.parquet.write_table,
    }
    write[kind](rows, tmp_path / "rows")
    expected = ingest(store=tmp_path / "store", texts=rows["Text"].to_pylist())
    assert spool_text(tmp_path / "rows").fingerprint == expected.fingerprint


def test_other_json_is_text_and_a_record_without_its_text_is_refused(tmp_path):
    (tmp_path / "package.json").write_text('{"name": "x", "version": 1}')
    assert text_of(spool_text(tmp_path / "package.json")) == '{"name": "x", "version": 1}'
    code = write_jsonl(tmp_path / "code.jsonl", [{"id": 1, "content": "one"}] * 2)
    with pytest.raises(InputError, match="no column 'text', only 'id', 'content'"):
        spool_text([tmp_path / "package.json", code])
    with pytest.raises(InputError, match="line 2: column 'text' holds no text"):
        spool_text(write_jsonl(tmp_path / "rows.jsonl", [{"text": "one"}, {"body": "two"}]))


@pytest.mark.parametrize("tokenizer", ["char", "word"])
def test_appending_keeps_ids(store, tokenizer):
    first = ingest(store=store, texts=["c b b"], tokenizer=tokenizer, terminator=";")
    second = ingest(store=store, texts=["a a a;c"], append=True)
    assert second.vocabulary == [*first.vocabulary, "a"]
    assert all_tokens(second)[: len(first)] == all_tokens(first)
    assert (text_of(second), second.documents) == ("c b b;a a a;c;", 3)
    assert second.fingerprint != first.fingerprint


def test_the_fingerprint_tells_texts_with_equal_ids_apart(tmp_path):
    assert (
        ingest(store=tmp_path / "a", texts=["ab"]).fingerprint
        != ingest(store=tmp_path / "b", texts=["xy"]).fingerprint
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "already holds a corpus.*--append.*--replace"),
        ({"append": True, "replace": True}, "Choose one"),
        ({"append": True, "tokenizer": "word"}, "tokenizer is 'word'"),
        ({"append": True, "terminator": "x"}, "terminator is 'x'"),
        ({"replace": True, "texts": ["", ""]}, "holds no text"),
        ({"replace": True, "texts": "one string"}, "texts is one string"),
        ({"append": True, "texts": ["a" * 500_000, 7]}, r"texts\[1\] is a int"),
        ({"replace": True, "texts": ["a\ud83d"]}, "half of a character"),
        ({"replace": True, "tokenizer": "word", "vocab_size": 0}, "vocab_size is 0"),
        ({"replace": True, "texts": None}, "nothing to ingest"),
    ],
)
def test_a_refused_ingest_changes_nothing(store, options, message):
    ingest(store=store, texts=["earlier"])
    with pytest.raises(InputError, match=message):
        ingest(store=store, **{"texts": ["later"]} | options)
    assert text_of(open_corpus(store)) == "earlier"
    assert text_of(ingest(store=store, texts=["!"], append=True)) == "earlier!"


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_folder_that_is_not_a_corpus_is_never_touched(tmp_path, mode):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(InputError, match="not a corpus and holds other things"):
        ingest(store=tmp_path, texts=["a"], **{mode: True})
    with pytest.raises(InputError, match="cannot be used as a folder"):
        ingest(store=tmp_path / "manifest.json", texts=["a"], **{mode: True})
    assert contents(tmp_path) == {"manifest.json": b"{}"}


def test_replacing_removes_the_old_blocks_and_nothing_else(tmp_path):
    ingest(store=tmp_path, texts=["a"])
    before = set(contents(tmp_path))
    (tmp_path / "notes.blocks").write_text("mine")
    ingest(store=tmp_path, texts=["b"], replace=True)
    assert before & set(contents(tmp_path)) == {"tetherlm-corpus.json"}
    assert contents(tmp_path)["notes.blocks"] == b"mine"


def test_a_failed_first_ingest_leaves_no_corpus(store):
    with pytest.raises(InputError, match="holds no text"):
        ingest(store=store, texts=[])
    with pytest.raises(InputError, match="holds no corpus"):
        open_corpus(store)
    assert not Path(store).exists()


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_kill_9_in_mid_ingest_leaves_the_earlier_corpus(store, mode):
    ingest(store=store, texts=["earlier"])
    code = "def texts():\n yield 'x' * 9_000_000\n os.kill(os.getpid(), 9)\n"
    assert python(code + f"ingest(store=sys.argv[1], texts=texts(), {mode}=True)", store).returncode == -9
    assert text_of(open_corpus(store)) == "earlier"
    corpus = ingest(store=store, texts=[" and later"], append=True)
    assert text_of(corpus) == "earlier and later"


@pytest.mark.parametrize(("mode", "later"), [("append", "earlierlater"), ("replace", "later")])
def test_kill_9_at_each_step_of_publishing_leaves_one_corpus_or_the_other(tmp_path, mode, later):
    def die_at(step):
        steps = iter(range(step, -1, -1))
        os.fsync = lambda descriptor: next(steps) or os.kill(os.getpid(), signal.SIGKILL)
        ingest(store=tmp_path, texts=["later"], **{mode: True})

    outcomes = []
    for step in range(8):
        ingest(store=tmp_path, texts=["earlier"], replace=True)
        child = multiprocessing.get_context("fork").Process(target=die_at, args=[step])
        child.start()
        child.join()
        outcomes.append((child.exitcode, text_of(open_corpus(tmp_path))))
    assert outcomes == [(-9, "earlier")] * 6 + [(-9, later), (0, later)]


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_full_disk_leaves_the_folder_as_it_was(tmp_path, mode):
    ingest(store=tmp_path, texts=["earlier"])
    before = contents(tmp_path)
    code = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
    done = python(code + f"ingest(store=sys.argv[1], texts=['x' * 3_000_000], {mode}=True)", tmp_path)
    assert "StoreError: cannot write" in done.stderr.splitlines()[-1]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL])
def test_a_disk_without_locks_or_syncing_warns_and_works(tmp_path, monkeypatch, caplog, code):
    def unsupported(*_):
        raise OSError(code, "Not here")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr("os.fsync", unsupported)
    ingest(store=tmp_path, texts=["earlier"])
    assert text_of(ingest(store=tmp_path, texts=["!"], append=True)) == "earlier!"
    assert "without locks" in caplog.text


def test_a_disk_that_refuses_to_sync_gives_a_message(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("os.fsync", refuse)
    with pytest.raises(StoreError, match=r"cannot write .*Operation not permitted"):
        ingest(store=tmp_path, texts=["a"])


def test_a_vocab_size_that_has_no_effect_is_pointed_out(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("a b c")
    ingest(tmp_path / "a.txt", tmp_path / "words", tokenizer="word", vocab_size=5)
    ingest(tmp_path / "a.txt", tmp_path / "default")
    spool_text(tmp_path / "a.txt", vocab_size=65536)
    assert not caplog.messages
    ingest(tmp_path / "a.txt", tmp_path / "characters", vocab_size=5)
    ingest(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}]), tmp_path / "records", vocab_size=5)
    ingest(tmp_path / "a.txt", tmp_path / "words", append=True, vocab_size=2)
    assert caplog.messages == [
        "--vocab-size 5 has no effect: it is for --tokenizer word, and these are char tokens.",
        "--vocab-size 5 has no effect: it is for --tokenizer word, and prompt records have no tokens.",
        "--vocab-size 2 has no effect: the corpus keeps the 3 words that it already has.",
    ]


def test_decoding_a_batch_says_to_decode_its_rows(tmp_path):
    corpus = ingest(store=tmp_path, texts=["abcde"])
    [(contexts, labels)] = corpus.windows(3).in_order(3)
    assert [corpus.decode(row) for row in contexts] == ["abc", "bcd", "cde"]
    assert corpus.decode(labels[0]) == "d"
    for batch in contexts, contexts[:, :1], contexts.tolist(), list(contexts):
        with pytest.raises(InputError, match=r"a batch.*for row in batch"):
            corpus.decode(batch)
    for wrong in "abc", [2.5], None:
        with pytest.raises(InputError, match="is not a token id"):
            corpus.decode(wrong)


def test_the_home_folder_of_an_unknown_user_is_a_missing_path(tmp_path):
    for use, message in [
        (lambda path: ingest(path, tmp_path), "There is no file '~no-such-user/x'"),
        (open_corpus, "holds no corpus"),
        (lambda path: ingest(store=tmp_path, texts=["a"], tokenizer=path), "is not char, word, or a model"),
    ]:
        with pytest.raises(InputError, match=message):
            use("~no-such-user/x")


def test_a_second_writer_is_refused_and_readers_see_the_earlier_corpus(store):
    def texts():
        yield "x" * 5_000_000
        with pytest.raises(InputError, match="another ingest is writing"):
            ingest(store=store, texts=["intruder"], replace=True)
        assert text_of(open_corpus(store)) == "earlier"

    ingest(store=store, texts=["earlier"])
    assert len(ingest(store=store, texts=texts(), append=True)) == 8 + 5_000_001


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_reader_in_mid_epoch_finishes_on_its_own_corpus(store, mode):
    corpus = ingest(store=store, texts=[random_text(200_000)])
    windows = corpus.windows(3)
    windows.runs_per_buffer = 1
    expected = [labels.tolist() for _, labels in windows.batches(10_000)]
    batches = iter(windows.batches(10_000))
    served = [next(batches)]
    ingest(store=store, texts=[random_text(300_000, seed=1).upper()], **{mode: True})
    assert [labels.tolist() for _, labels in [*served, *batches]] == expected
    assert text_of(corpus) == random_text(200_000)


def test_a_closed_corpus_says_so(store):
    with ingest(store=store, texts=["abcd"]) as corpus:
        windows = corpus.windows(3)
    with pytest.raises(StoreError, match="was closed"):
        windows.sample(1)


def test_spawned_workers_get_the_same_batches(postgres_store, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", ({"row": row} for row in range(8)))
    views = [
        ingest(path, tmp_path / "store").records(),
        ingest(path, postgres_store).records(),
        numbered_records(8),
    ]
    expected = numbers(*views[0].batches(3))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert [numbers(*pool.apply(list, [view.batches(3)])) for view in views] == [expected] * 3


def test_a_temporary_corpus_has_no_name_on_disk_and_needs_no_heavy_import(tmp_path):
    code = "kept = spool_records([('', {})])\n"
    code += "print(os.listdir(sys.argv[1]), {'torch', 'transformers'} & {*sys.modules})"
    assert python(code, tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}).stdout == "[] set()\n"


@pytest.mark.parametrize(
    ("tokenizer", "unit"),
    [("char", "ab "), ("word", "a"), ("word", "a" * 200 + " ")],
    ids=["char", "one word", "words"],
)
def test_one_long_line_ingests_in_flat_memory(tmp_path, tokenizer, unit):
    def peak(megabytes):
        (tmp_path / "line.txt").write_text(unit * (megabytes * 10**6 // len(unit)))
        tracemalloc.start()
        try:
            ingest(
                tmp_path / "line.txt", tmp_path / "store", tokenizer=tokenizer, terminator="\n", replace=True
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < peak(6) + 2_000_000
