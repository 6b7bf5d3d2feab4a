"""What a run says of itself, as it goes and when it ends."""

import json
import re
import sys

import pytest
import torch

from tests.processes import wait_for
from tests.scenarios import Game, train
from tests.tuning import tune
from tetherlm import progress
from tetherlm.cli.flags import parse_flags
from tetherlm.cli.main import main
from tetherlm.settings import SftSettings
from tetherlm.trainer.scoring import Scorer


def test_a_long_step_says_what_it_is_doing(tiny_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(progress._SILENT_SECONDS, "log", 0.02)
    said, totals = [], Scorer._totals

    def until_it_says(text):
        wait_for(lambda: said.append(capsys.readouterr().err) or text in "".join(said), lambda: True)

    def slow_reward(completions):
        until_it_says("waiting for rewards)")
        return [len(text) for text in completions]

    monkeypatch.setattr(Scorer, "_totals", lambda scorer: until_it_says("up to 12 of 12)") or totals(scorer))
    tune(tiny_folder, tmp_path, reward=slow_reward, max_steps=1)
    assert re.search(r"Training 0/1 \(\d+ s since then: waiting for rewards\)", "".join(said))


@pytest.mark.parametrize(
    ("value", "advice", "other"), [(1, "harder prompts", "easier"), (0, "easier prompts", "harder")]
)
def test_when_all_tie_one_piece_of_advice_is_given(value, advice, other, tiny_folder, tmp_path, capsys):
    result = tune(tiny_folder, tmp_path, reward=lambda completions: [value] * len(completions), max_steps=6)
    warning, verdict = (line for line in capsys.readouterr().err.splitlines() if advice in line)
    assert "no signal" in warning and verdict.startswith("Is it learning? No clear change.")
    assert other not in warning + verdict + result.report.read_text()


@pytest.mark.parametrize("scenario", ["lora", "dpo"])
def test_a_run_with_no_clear_change_says_so_and_what_to_try(scenario, inputs, tmp_path, capsys):
    train(inputs, scenario, tmp_path, learning_rate=0.0)
    (verdict,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Is it learning?"))
    assert "No clear change." in verdict and verdict.endswith("a higher --learning-rate.")


def test_one_thread_and_no_prompts_are_spoken_of_plainly(inputs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    tune(inputs / "agent-model", tmp_path, prompts=None, reward=None, environment_factory=Game, max_steps=1)
    said = capsys.readouterr().err
    assert "CPU, 1 thread;" in said and "list" not in said


@pytest.mark.parametrize(
    "command",
    [
        *(
            f"grpo --model m --prompts p --reward number --output-dir o --{name} URL"
            for name in ("seed", "tools")
        ),
        "grpo --model URL --prompts p --reward number --output-dir o",
        "distill --model m --teacher=URL --prompts p --output-dir o",
        "pretrain --corpus c --output-dir URL",
        "pretrain --corpus c --output-dir o URL",
        "report URL",
        "URL",
    ],
)
def test_an_address_in_the_wrong_place_is_refused_without_its_password(
    command, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(command.replace("URL", "postgresql://me:hunter2@localhost/db#books").split()))
    said = "".join(capsys.readouterr())
    assert said and "hunter" not in said and not list(tmp_path.iterdir())


def test_when_every_tool_call_fails_the_verdict_does_not_blame_the_prompts(inputs, tmp_path, capsys):
    def peek() -> int:
        """Looks."""
        raise ConnectionError("it is down")

    options = {"tools": [peek], "max_completion_length": 90, "num_generations": 2}
    tune(inputs / "agent-model", tmp_path, reward=lambda completions: [0] * len(completions), **options)
    said = capsys.readouterr().err
    assert "Every tool call fails" in said and "easier" not in said


def test_a_run_of_the_first_release_keeps_its_reading_of_a_typed_line_break(tmp_path):
    def template(*flags):
        given = ["--model", "m", "--examples", "e", "--prompt-template", r"{q}\nsay:\nA", *flags]
        return parse_flags(SftSettings, "sft", [*given, "--output-dir", str(tmp_path)], False)[
            0
        ].prompt_template

    stored = {"format": "tetherlm-run", "format_version": 1, "kind": "sft", "identity": {}}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert (template(), template("--overwrite")) == ("{q}\\nsay:\nA", "{q}\nsay:\nA")
