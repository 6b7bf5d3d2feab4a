"""Runs and checkpoints as models, the best model, and what a run may never replace."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tetherlm
from tests.scenarios import StopError, record, stop_after, train
from tests.tiny import save_tiny
from tests.tuning import PROMPTS, logged, saved_weights, tune
from tetherlm.errors import InputError


def texts(model):
    return tetherlm.generate(model, "a", num_generations=8, max_completion_length=8, device="cpu")


@pytest.mark.parametrize("scenario", ["grpo", "lora", "ngram", "sft"])
def test_a_run_and_its_checkpoint_are_the_model_wherever_they_are(scenario, inputs, tmp_path):
    result = train(inputs, scenario, tmp_path / "run", max_steps=2, learning_rate=0.05)
    expected = texts(result.model_dir)
    copy = shutil.copytree(tmp_path / "run" / "checkpoints" / "step-00000002", tmp_path / "kept")
    assert texts(tmp_path / "run") == expected
    shutil.rmtree(tmp_path / "run")
    assert texts(copy) == texts(tetherlm.merge(copy, tmp_path / "plain")) == expected
    if scenario != "ngram":
        onward = tune(copy, tmp_path / "onward", max_steps=1, learning_rate=0).output_dir
        shutil.rmtree(copy)
        assert texts(onward / "checkpoints" / "step-00000001") == expected


def test_a_stopped_run_gives_its_newest_checkpoint_and_a_damaged_one_is_named(inputs, tmp_path):
    with pytest.raises(StopError):
        train(inputs, "grpo", tmp_path, callback=stop_after(4), save_steps=1, save_total_limit=3)
    checkpoints = sorted((tmp_path / "checkpoints").iterdir())
    assert [path.name[-1] for path in checkpoints] == ["2", "3", "4"]
    assert texts(tmp_path) == texts(checkpoints[-1])
    with pytest.raises(InputError, match="needs a base that stays"):
        tune(checkpoints[-1], tmp_path / "other", lora_r=2)
    next(checkpoints[0].glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(InputError, match="is damaged"):
        texts(checkpoints[0])


def peaks_at_step_2(completions, trainer_state):
    return [len(text) / 100 - abs(trainer_state.global_step - 2) for text in completions]


def test_the_best_model_is_kept_through_a_stop(tiny_folder, tmp_path):
    options = {"reward": peaks_at_step_2, "eval_prompts": PROMPTS[:2], "eval_steps": 1}
    with pytest.raises(StopError):
        tune(tiny_folder, tmp_path / "run", max_steps=4, callback=stop_after(3), **options)
    result = tune(tiny_folder, tmp_path / "run", max_steps=4, **options)
    assert result.best == logged(tmp_path / "run", "evals")[2] == record(tmp_path / "run")["result"]["best"]
    tune(tiny_folder, tmp_path / "short", max_steps=2, **options)
    best = AutoModelForCausalLM.from_pretrained(result.best_model_dir)
    torch.testing.assert_close(best.state_dict(), saved_weights(tmp_path / "short"), rtol=0, atol=0)
    assert "best model is that of step 2" in result.report.read_text()
    assert tune(tiny_folder, tmp_path / "none", max_steps=1, eval_prompts=PROMPTS[:2]).best_model_dir is None


def test_a_run_never_replaces_what_it_reads(tiny_folder, tmp_path):
    run = tune(tiny_folder, tmp_path / "run", max_steps=1, eval_prompts=PROMPTS[:1], eval_steps=1).output_dir
    adapter = tune(run / "model", tmp_path / "adapter", max_steps=1, lora_r=2).model_dir
    (tmp_path / "link").symlink_to(run / "best")
    (run / "model" / "mine.py").write_text("def mine(completions):\n    return [0] * len(completions)\n")
    before = load_file(run / "model" / "model.safetensors")
    loaded = {
        "model": AutoModelForCausalLM.from_pretrained(run / "model"),
        "tokenizer": AutoTokenizer.from_pretrained(tiny_folder),
    }
    for options in (
        *(
            {"model": one}
            for one in (run, run / "best", run / "checkpoints" / "step-00000001", adapter, tmp_path / "link")
        ),
        loaded,
        {"model": tiny_folder, "reference": run},
        {"model": tiny_folder, "reference": adapter},
        {"model": tiny_folder, "prompts": run / "samples.jsonl"},
        {"model": tiny_folder, "reward": f"{run}/model/mine.py:mine"},
    ):
        with pytest.raises(InputError, match="The run would replace"):
            tune(output_dir=run, overwrite=True, **options)
    torch.testing.assert_close(saved_weights(run), before)


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "rope_parameters"),
        ("generation_config.json", {"eos_token_id": [1, 7]}, "end tokens"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "normalizer"),
    ],
)
def test_a_resume_is_refused_by_the_name_of_what_changed(file, change, named, tmp_path):
    path = Path(save_tiny(tmp_path / "model"), file)
    tune(path.parent, tmp_path / "run", max_steps=1)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=named):
        tune(path.parent, tmp_path / "run", max_steps=2)


def test_a_changed_config_of_a_base_or_a_reference_is_refused(tiny_folder, tmp_path):
    config = Path(save_tiny(tmp_path / "other"), "config.json")
    adapter = tune(config.parent, tmp_path / "adapter", max_steps=1, lora_r=2).model_dir
    tune(tiny_folder, tmp_path / "run", max_steps=1, reference=config.parent)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    with pytest.raises(InputError, match="are not those that the adapter"):
        tetherlm.generate(adapter, "a")
    with pytest.raises(InputError, match="the reference's rms_norm_eps"):
        tune(tiny_folder, tmp_path / "run", max_steps=2, reference=config.parent)


def test_a_checkpoint_that_would_lose_a_loaded_models_new_rows_only_resumes(tiny_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    tune(model, tmp_path, tokenizer=AutoTokenizer.from_pretrained(tiny_folder), max_steps=1, lora_r=2)
    with pytest.raises(InputError, match="can only resume"):
        tetherlm.generate(tmp_path / "checkpoints" / "step-00000001", "a")
