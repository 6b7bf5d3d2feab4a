import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, logged
from tetherlm.cli.flags import parse_flags
from tetherlm.cli.main import COMMANDS, main
from tetherlm.settings import EvalSettings, GenerateSettings, GrpoSettings, flag

ESCAPE = "\x1b]0;title\x07"


@pytest.fixture(autouse=True)
def in_a_folder_with_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_prompts(PROMPTS)


def write_prompts(rows):
    Path("prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def task(model, rewards=("number", "length")):
    return [
        "--model",
        model,
        "--prompts",
        "prompts.jsonl",
        "--reward",
        *rewards,
        "--max-completion-length",
        "5",
        "--device",
        "cpu",
    ]


def grpo(model, *flags):
    usual = task(model)
    if "--prompts" in flags:  # A flag that takes a list may be given only once.
        del usual[usual.index("--prompts") : usual.index("--prompts") + 2]
    return main(["grpo", *usual, "--output-dir", "run", *flags])


def test_help_import_and_early_errors_need_no_torch():
    script = """
import sys, tetherlm
from tetherlm.cli.main import COMMANDS, main
for command in COMMANDS:
    assert main([command, "--help"]) == 0
for prompts, reward in ("missing.jsonl", "number"), ("prompts.jsonl", "nubmer"):
    assert main(["grpo", "--model", "m", "--prompts", prompts, "--reward", reward, "--output-dir", "o"]) == 2
assert main(["ingest", "prompts.jsonl", "--store", "store"]) == main(["inspect", "store"]) == 0
tetherlm.train_grpo
assert "torch" not in sys.modules
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    for kind in (command.settings for command in COMMANDS.values()):
        assert all(flag(name) in shown for name in kind.model_fields if name != kind.positional)


def test_flags_win_over_the_config_file_even_at_their_defaults():
    Path("c.toml").write_text(
        'model = "m"\nprompts = "p"\nreward = "number"\noutput-dir = "o"\n'
        "beta = 0.2\nseed = 3\noverwrite = true"
    )
    flags = ["--config", "c.toml", "--beta=0.05", "--no-overwrite", "--memory", "2GiB", "--reward", "a", "b"]
    flags += [
        "--reward-weights",
        "1",
        "-0.5",
        "--chat-template-kwargs",
        '{"x": false}',
        "--system-prompt",
        "None",
    ]
    settings, _ = parse_flags(GrpoSettings, "grpo", flags, False)
    assert (settings.beta, settings.seed, settings.overwrite, settings.memory) == (0.05, 3, False, 2**31)
    assert (settings.reward_weights, settings.chat_template_kwargs, settings.system_prompt) == (
        [1, -0.5],
        {"x": False},
        "None",
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-generations", "1"], "--num-generations"),
        (["--memory", "6"], "such as 6GiB"),
        (["--scale-rewards", "group"], "scale_rewards='none'"),
        (
            ["--config", "typo.toml"],
            "typo.toml: Unknown setting 'learning_rat'. Did you mean 'learning_rate'?",
        ),
        (["--model", "./nowhere"], "no such folder"),
        (["--prompts", "openai/gsm8k"], "load_dataset"),
        (["--max-completion-length", "128"], "no room for a prompt"),
        (["--max-completion-length", "120"], "prompts.jsonl, line 3"),
        (["--output-dir", "."], "never overwritten"),
        (["--device", "cuda:63"], "--device cpu"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(tiny_folder, capsys, flags, message):
    Path("typo.toml").write_text("learning_rat = 1")
    assert grpo(tiny_folder, *flags) == 2
    shown = capsys.readouterr()
    assert message in shown.err
    assert not shown.out
    assert not list(Path().glob("run/*"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "", "answer": "1"}, "line 8"),
        ({"prompt": "x", "answer": "none"}, "line 8"),
        ({"answer": "1"}, "line 8"),
    ],
)
def test_a_bad_row_is_named_before_training(tiny_folder, capsys, row, message):
    write_prompts([*PROMPTS, row])
    assert grpo(tiny_folder) == 2
    assert f"prompts.jsonl, {message}" in capsys.readouterr().err


def test_long_prompts_can_be_skipped_with_a_count(tiny_folder, capsys):
    write_prompts([{"prompt": "x" * 200, "answer": "1"}, *PROMPTS])
    assert grpo(tiny_folder, "--on-long-prompt", "skip", "--log-samples", "-1") == 0
    assert "Skipped 1 of 8" in capsys.readouterr().err
    assert {row["row"] for row in logged("run", "samples")} == set(range(1, 8))


def test_a_run_its_report_and_the_same_command_again(tiny_folder, capsys):
    assert grpo(tiny_folder, "--eval-prompts", "prompts.jsonl") == 0
    first = capsys.readouterr()
    assert "Reward, sampled" in first.out
    assert "Training 1/1  reward" in first.err
    assert main(["report", "run", "--output", "page.html"]) == 0
    assert "what is 7?" in Path("page.html").read_text()
    capsys.readouterr()
    assert grpo(tiny_folder, "--eval-prompts", "prompts.jsonl") == 0
    again = capsys.readouterr()
    assert "--overwrite" in again.err
    assert again.out == first.out


def test_a_dry_run_shows_the_templated_prompt_and_writes_nothing(capsys):
    assert grpo(save_tiny("chat", chat=True), "--dry-run", "--system-prompt", "be brief") == 0
    shown = capsys.readouterr().out
    assert "<bos>system:be brief<end>user:1+1?<end>assistant:" in shown
    assert "Memory: at most" in shown
    assert not Path("run").exists()


def test_gsm8k_works_as_it_is(public_data, capsys):
    model = save_tiny("long", max_position_embeddings=2048)
    assert grpo(model, "--prompts", str(public_data / "gsm8k_train.jsonl"), "--dry-run") == 0
    assert "Its rewards: number" in capsys.readouterr().out


def test_json_output(tiny_folder, capsys):
    assert main(["eval", *task(tiny_folder), "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["sampled"]["rewards"]) == {"number", "length"}
    assert main(["generate", "--model", tiny_folder, "--num-generations", "3", "--top-k", "1", "--json"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(rows) == 3
    assert rows[0] == rows[1] == rows[2]


def test_control_characters_do_nothing_in_a_terminal(capsys):
    tiny_model(vocab_size=6).save_pretrained("hostile")
    tiny_tokenizer(characters=[ESCAPE, "[/red]"]).save_pretrained("hostile")
    assert main(["generate", "--model", "hostile", "--num-generations", "20"]) == 0
    shown = capsys.readouterr().out
    assert r"\x1b]0;title\x07" in shown
    assert "[/red]" in shown

    Path("loud.py").write_text(f"def reward(completions):\n    raise ValueError({ESCAPE + '[/red]'!r})")
    reader, writer = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "tetherlm",
        "grpo",
        *task("hostile", ["loud.py:reward"]),
        "--output-dir",
        "run",
    ]
    command += ["--on-reward-error", "skip"]
    with subprocess.Popen(
        command, stdout=writer, stderr=writer, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    ) as process:
        os.close(writer)
        screen = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(reader, 4096):
                screen += chunk
    os.close(reader)
    assert process.returncode == 0
    assert "━" in screen.decode()
    assert b"title" in screen
    assert b"\x1b]0" not in screen


def test_ingest_and_inspect(capsys):
    Path("names.txt").write_text("ann\nbob\n" * 50)
    assert main(["ingest", "names.txt", "--store", "store", "--terminator", r"\n"]) == 0
    assert main(["ingest", "names.txt", "--store", "store"]) == 2
    assert main(["inspect", "store", "--verify", "--sample", "1"]) == 0
    shown = capsys.readouterr().out
    assert "400 char tokens; documents: 100" in shown
    assert r"ann\nbob" in shown
    assert "match their checksums" in shown


@pytest.mark.parametrize(
    ("typed", "template"),
    [
        (r"{q}\nAnswer:", "{q}\nAnswer:"),
        (r"{q} \neq 1", r"{q} \neq 1"),
        (r"{q}\nequal to:", "{q}\nequal to:"),
        ("{q}\n" + r"\n", "{q}\n" + r"\n"),
    ],
)
def test_line_breaks_in_a_typed_template(typed, template):
    flags = [*task("m"), "--output-dir", "o", "--prompt-template", typed]
    assert parse_flags(GrpoSettings, "grpo", flags, False)[0].prompt_template == template


def test_what_would_be_misread_is_refused(capsys):
    assert main(["grpo", *task("m"), "--reward", "exact"]) == 2
    assert "--reward is given twice" in capsys.readouterr().err
    Path("c.toml").write_text('eval_prompts = ["prompts.jsonl", "absent.jsonl"]')
    assert grpo("m", "--config", "c.toml") == 2
    assert "absent.jsonl" in capsys.readouterr().err
    assert grpo("m", "--eval-prompts", "gone", "lost") == 2
    assert "gone" in capsys.readouterr().err
    Path("q.csv").write_text("question,answer\nwhy,1\n")
    Path("lines.txt").write_text("one\ntwo\n")
    assert main(["ingest", "q.csv", "--store", "store"]) == 0
    assert main(["ingest", "lines.txt", "--store", "store", "--append"]) == 2


def test_a_full_vocabulary_grows_only_when_asked(capsys):
    Path("words.txt").write_text("a b c d e")
    for flags, size in (["--vocab-size", "2"], 4), (["--append"], 4), (["--append", "--vocab-size", "3"], 5):
        assert main(["ingest", "words.txt", "--store", "store", "--tokenizer", "word", *flags]) == 0
        assert f"vocabulary: {size};" in capsys.readouterr().out


def test_a_run_inside_its_corpus_folder_with_batches_of_one(capsys):
    Path("books").mkdir()
    Path("books/one.txt").write_text("abcdefg" * 20)
    command = ["pretrain", "--corpus", "books", "--output-dir", "books/run", "--batch-size", "1"]
    assert main([*command, "--max-steps", "2"]) == main([*command, "--max-steps", "2"]) == 0
    assert "has finished" in capsys.readouterr().err
    Path("other.txt").write_text("xyz" * 50)
    further = ["--corpus", "other.txt", "--model", "books/run/model", "--terminator", "=="]
    assert main(["pretrain", *further, "--output-dir", "further", "--dry-run"]) == 0
    warnings = capsys.readouterr().err
    assert "100.0% of the corpus's tokens are outside" in warnings
    assert "divides nothing" in warnings


@pytest.mark.parametrize(
    "flags", [["--seed", "\x1b[2J"], ["--dtype", "\x1b[2J"], ["--device", "\x1b[2J"], ["\x1b[2J"]]
)
def test_a_bad_value_with_terminal_escapes_is_shown_as_text(flags, capsys):
    with suppress(SystemExit):
        main(["generate", "--model", "m", *flags])
    shown = capsys.readouterr()
    assert "\x1b" not in shown.out + shown.err and "2J" in shown.err


def test_a_typed_line_break_is_one_in_a_prompt_and_in_a_stop_string():
    assert (
        parse_flags(GenerateSettings, "generate", ["--model", "m", "--prompt", r"A:\nB"], False)[0].prompt
        == "A:\nB"
    )
    flags = [*task("m"), "--stop-strings", r"\n\n", "x"]
    assert parse_flags(EvalSettings, "eval", flags, False)[0].stop_strings == ["\n\n", "x"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that is always full")
def test_a_full_standard_output_is_a_short_message():
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run(
            [sys.executable, "-m", "tetherlm", "--version"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert ended.returncode == 1 and ended.stderr.startswith("Error: Could not write to standard output")
    assert len(ended.stderr.splitlines()) == 1
