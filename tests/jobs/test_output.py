"""`generate --prompts` and `eval --output`."""

import json

import pytest
import torch

import tetherlm
from tests.tiny import END, stock_logps, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, digit_share, tune
from tetherlm.cli.main import main
from tetherlm.episodes.runner import EpisodeRunner
from tetherlm.errors import InputError

SHORT = {"max_completion_length": 5, "device": "cpu"}


def rows_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_generation_streams_in_order_and_does_not_depend_on_its_chunks(tiny_folder, tmp_path, monkeypatch):
    whole = tetherlm.generate(tiny_folder, prompts=PROMPTS, num_generations=2, **SHORT)
    monkeypatch.setattr("tetherlm.episodes.runner._COMPLETIONS_AT_ONCE", 4)
    on_disk, output = [], tmp_path / "new" / "out.jsonl"
    play = EpisodeRunner.sample
    monkeypatch.setattr(
        EpisodeRunner, "sample", lambda *arguments: on_disk.append(len(rows_in(output))) or play(*arguments)
    )
    assert tetherlm.generate(tiny_folder, prompts=PROMPTS, num_generations=2, output=output, **SHORT) == []
    rows = rows_in(output)
    assert on_disk == [0, 4, 8, 12] and [row["completion"] for row in rows] == whole
    assert [(row["row"], row["prompt"], row["answer"]) for row in rows[::2]] == [
        (n, one["prompt"], "1") for n, one in enumerate(PROMPTS)
    ]
    for row in rows:
        expected = stock_logps(tiny_model(), tiny_tokenizer().encode(row["prompt"]), row["completion_ids"])
        assert row["logprob"] == pytest.approx(expected.sum().item(), abs=1e-4)


def test_no_file_is_replaced_unasked_or_before_the_checks(tiny_folder, tmp_path, capsys):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text("a\nb\n")
    output.write_text("kept")
    command = ["generate", "--model", tiny_folder, "--prompts", str(prompts), "--output"]
    for flags, message in (
        ([str(output)], "--overwrite"),
        ([str(prompts), "--overwrite"], "is the file of prompts"),
        ([str(output), "--overwrite", "--max-completion-length", "500"], "no room"),
    ):
        assert main([*command, *flags]) == 2 and message in capsys.readouterr().err
    assert (output.read_text(), prompts.read_text()) == ("kept", "a\nb\n")
    assert main([*command, str(output), "--overwrite", "--max-completion-length", "3"]) == 0
    assert len(rows_in(output)) == 2 and not capsys.readouterr().out


@pytest.mark.parametrize("greedily", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_greedy_evaluation_writes_what_stock_generate_gives(greedily, tiny_folder, tmp_path):
    result = tetherlm.evaluate(
        model=tiny_folder,
        prompts=PROMPTS,
        reward=digit_share,
        output=tmp_path / "out",
        num_generations=1,
        **SHORT | greedily,
    )
    tokenizer, rows = tiny_tokenizer(), rows_in(tmp_path / "out")
    assert result["sampled"] == result["greedy"] and len(rows) == len(PROMPTS)
    for row in rows:
        ids = torch.tensor([tokenizer.encode(row["prompt"])])
        stock = tiny_model().generate(ids, max_new_tokens=5, do_sample=False, eos_token_id=END)[
            0, ids.shape[1] :
        ]
        assert row["completion"] == tokenizer.decode(stock, skip_special_tokens=True)
        assert row["reward"] == digit_share([row["completion"]])[0]


def has_digit(completions):
    return [2.0 if any(map(str.isdigit, text)) else -1.0 for text in completions]


def test_pass_at_k_goes_by_any_reward_of_two_values(tiny_folder, tmp_path):
    options = {
        "model": tiny_folder,
        "prompts": PROMPTS,
        "reward": [digit_share, has_digit],
        "num_generations": 2,
        **SHORT,
    }
    chances = tetherlm.evaluate(pass_reward="has_digit", output=tmp_path / "out", **options)["pass_at_k"]
    passed = torch.tensor([row["rewards"]["has_digit"] == 2 for row in rows_in(tmp_path / "out")]).view(-1, 2)
    assert chances == pytest.approx(
        {"1": passed.double().mean().item(), "2": passed.any(1).double().mean().item()}
    )
    assert 0 < chances["1"] < chances["2"]
    with pytest.raises(InputError, match="names are 'digit_share', 'has_digit'"):
        tetherlm.evaluate(pass_reward="right", **options)


def test_truncated_sampling_stays_out_of_training(tiny_folder, tmp_path):
    with pytest.raises(InputError, match=r"'top_p'.*off-policy"):
        tune(tiny_folder, tmp_path, top_p=0.9)
