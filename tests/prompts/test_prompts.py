import gzip
import json
import logging
import subprocess
import sys
import tracemalloc

import pytest

from tetherlm.corpus.ingest import ingest
from tetherlm.errors import InputError
from tetherlm.prompts.prompt_set import Prompt, check_source, load_prompts
from tetherlm.settings import TaskOptions

ROWS = [{"question": f"What is {row}+1?", "answer": f"{row + 1:03}"} for row in range(1200)]


def accept_all(prompts):
    return [True] * len(prompts)


def load(source, accept=accept_all, on_progress=None, **options):
    options = TaskOptions(prompts=source, reward="exact", **options)
    return load_prompts(source, options, accept=accept, on_progress=on_progress)


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_prompts_come_back_in_file_order_with_their_places(tmp_path, caplog):
    path = tmp_path / "train.jsonl"
    path.write_text('{"question": "a", "solution": 1}\n\n{"question": "b", "level": 2}\n')
    with caplog.at_level(logging.INFO):
        prompts = load(path)
    assert list(prompts) == [
        Prompt(0, f"{path}, line 1", "a", {"solution": 1, "answer": 1, "level": None}),
        Prompt(1, f"{path}, line 3", "b", {"solution": None, "answer": None, "level": 2}),
    ]
    assert (len(prompts), prompts.skipped, sorted(prompts.column_names)) == (
        2,
        0,
        ["answer", "level", "solution"],
    )
    assert caplog.messages == [f"{path}: the prompt is column 'question'; the answer is column 'solution'."]


def test_the_same_content_from_any_source_has_one_fingerprint_and_one_order(tmp_path):
    table = tmp_path / "a much longer name.txt"
    lines = ["answer;question", *(f"{row['answer']};{row['question']}" for row in ROWS)]
    table.write_bytes(gzip.compress("\r\n".join(lines).encode("utf-16")))
    path = json_lines(tmp_path / "a.jsonl", ROWS)
    ingest([path], tmp_path / "store").close()
    loaded = [load(source) for source in (ROWS, iter(ROWS), path, table, tmp_path / "store")]
    assert len({prompts.fingerprint for prompts in loaded}) == 1
    batches = [
        [(p.row, p.prompt, p.columns) for p in prompts.batch(9, seed=1, epoch=2, start=5)]
        for prompts in loaded
    ]
    assert batches == [batches[0]] * 5
    assert next(iter(loaded[-1])).location == f"{path}, line 1"


def test_the_fingerprint_follows_what_is_used():
    variants = [
        load(ROWS[:3]),
        load(ROWS[:3][::-1]),
        load([*ROWS[:2], {**ROWS[2], "answer": "3"}]),
        load(ROWS[:3], prompt_template="Q: {question}"),
        load(ROWS[:3], accept=lambda prompts: [True, False, True]),
    ]
    assert len({prompts.fingerprint for prompts in variants}) == len(variants)


def test_an_epoch_serves_each_prompt_once_and_resumes_anywhere():
    prompts = load(ROWS[:50])

    def rows(size, epoch, first=0):
        starts = range(first, 50, size)
        return [p.row for start in starts for p in prompts.batch(size, seed=3, epoch=epoch, start=start)]

    order = rows(16, 0)
    assert sorted(order) == list(range(50)) != order
    assert rows(7, 0, first=11) == order[11:]
    assert sorted(rows(16, 1)) == sorted(order)
    assert rows(16, 1) != order
    assert prompts.batch(16, seed=3, epoch=0, start=50) == []


def test_fewer_prompts_than_a_step_make_a_short_batch():
    assert [prompt.prompt for prompt in load(["only"]).batch(16, seed=0, epoch=0, start=0)] == ["only"]


def test_skipped_rows_are_counted_and_keep_the_others_row_numbers():
    progress = []
    prompts = load(ROWS, lambda batch: [prompt.row % 3 == 1 for prompt in batch], progress.append)
    assert [prompt.row for prompt in prompts] == list(range(1, 1200, 3))
    assert (len(prompts), prompts.skipped) == (400, 800)
    assert progress == [512, 1024, 1200]


def test_an_empty_last_prompt_is_named_before_anything_is_returned(tmp_path):
    with pytest.raises(InputError, match=r"a.jsonl, line 1201: the prompt is empty"):
        load(json_lines(tmp_path / "a.jsonl", [*ROWS, {"question": "", "answer": "1"}]))


def test_the_callers_check_sees_every_row_with_its_line(tmp_path):
    def refuse_long(prompts):
        for prompt in prompts:
            if len(prompt.prompt) > 100:
                raise InputError(f"{prompt.location}: too long")
        return accept_all(prompts)

    with pytest.raises(InputError, match=r"a.jsonl, line 1201: too long"):
        load(json_lines(tmp_path / "a.jsonl", [*ROWS, {"question": "a" * 101}]), refuse_long)


def test_sources_with_nothing_to_train_on_are_refused(tmp_path):
    (tmp_path / "header.csv").write_text("prompt,answer\n")
    ingest(store=tmp_path / "tokens", texts=["some text"]).close()
    for source, message in [
        ([], "The list holds no prompts"),
        (tmp_path / "header.csv", "header.csv holds no prompts"),
        (json_lines(tmp_path / "a.jsonl", [{"frage": "a"}]), "a.jsonl, line 1: no column.*'frage'"),
        (tmp_path / "tokens", "holds tokens, not prompts"),
        (
            [{"prompt": "a", f"note {row}": 1} for row in range(2000)],
            r"list\[1000\].*1,000 different columns",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            load(source)
    with pytest.raises(InputError, match="all 2 prompts were skipped"):
        load(["a", "b"], lambda prompts: [False, False])


def test_the_quick_check_reads_nothing(tmp_path):
    rows = iter(["a"])
    check_source(rows)
    assert list(rows) == ["a"]
    for source, message in [
        ("openai/gsm8k", "Hub"),
        (tmp_path, "not a corpus store"),
        ("~no-such-user/x", "There is no file"),
        (None, "holds no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            check_source(source)


def test_flags_reach_the_reader(tmp_path):
    path = tmp_path / "fragen.csv"
    path.write_bytes("Frage\nWie groß ist das?\n".encode("cp1252"))
    assert [p.prompt for p in load(path, encoding="cp1252", prompt_column="Frage")] == ["Wie groß ist das?"]


def test_large_prompts_are_not_all_held_at_once():
    tracemalloc.start()
    prompts = load(f"{row}" + "a" * 2**19 for row in range(160))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(prompts) == 160
    assert peak < 160 * 2**19 / 3


def test_no_heavy_library_is_imported():
    script = "import sys, tetherlm.prompts.prompt_set; "
    script += "print({'torch', 'pyarrow', 'datasets'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    "name", ["gsm8k_test.jsonl", "math500.jsonl", "chat_messages.jsonl", "verl_gsm8k_test.parquet"]
)
def test_ordinary_data_gets_no_warning(public_data, caplog, name):
    load(public_data / name)
    assert not [entry.message for entry in caplog.records if entry.levelno >= logging.WARNING]


def test_what_becomes_of_a_final_assistant_turn_is_said(caplog):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]
    with caplog.at_level(logging.INFO):
        load([{"prompt": turns, "answer": 1}])
        load([{"messages": turns, "answer": 1}])
    assert "'prompt', whose final assistant turn the model continues;" in caplog.messages[0]
    assert "'messages' without its final assistant turn;" in caplog.messages[1]


def test_gsm8k_needs_no_flags(public_data):
    path = public_data / "gsm8k_train.jsonl"
    expected = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert [{"question": prompt.prompt, **prompt.columns} for prompt in load(path)] == expected


def test_a_chat_files_last_turn_is_the_answer(public_data):
    path = public_data / "chat_messages.jsonl"
    chats = [json.loads(line)["messages"] for line in path.read_bytes().splitlines()]
    expected = [(chat[:-1], {"answer": chat[-1]["content"]}) for chat in chats]
    assert [(prompt.prompt, prompt.columns) for prompt in load(path)] == expected


def test_verls_parquet_needs_no_flags(public_data):
    prompts = list(load(public_data / "verl_gsm8k_test.parquet"))
    originals = [json.loads(line) for line in (public_data / "gsm8k_test.jsonl").read_bytes().splitlines()]
    assert len(prompts) == 1319
    for prompt, original in zip(prompts, originals, strict=True):
        assert prompt.prompt[0]["content"].startswith(original["question"])
        assert prompt.columns["answer"] == original["answer"].split("#### ")[1].replace(",", "")


@pytest.mark.parametrize("name", ["story", "reference"])
def test_unseen_text_that_first_comes_in_a_late_row_gets_one_warning(name, caplog):
    rows = [{"question": "How many?", "answer": "4", name: text} for text in ["", "Ann has four pears."]]
    load([rows[0]] * 600 + [rows[1]] * 600).close()
    assert caplog.text.count(f"The model will not see column '{name}'") == 1
