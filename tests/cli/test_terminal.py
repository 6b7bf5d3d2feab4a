"""What a run says of itself, as it goes and when it ends."""

import re

import pytest
import torch

from tests.processes import wait_for
from tests.scenarios import Game, train
from tests.tuning import tune
from tetherlm import progress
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
