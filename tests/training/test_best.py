"""best/ is never lost to a figure that cannot be compared with its own."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tetherlm
from tests.distributed.together import in_processes
from tests.scenarios import EXAMPLES, StopError, assert_same_weights, stop_after, train
from tests.tiny import save_tiny, tiny_tokenizer
from tests.tuning import PROMPTS, logged
from tetherlm.errors import InputError

# The held-out rows are not trained on, so their loss falls for a few steps, and then rises.
HELD_OUT = [{"prompt": "b", "answer": "1 ?"}, {"prompt": "cd", "answer": "1a "}]
MORE = [*HELD_OUT, {"prompt": "e", "answer": " 1"}]
OVERFITS = {
    "eval_examples": HELD_OUT,
    "eval_steps": 1,
    "lr_scheduler_type": "constant",
    "learning_rate": 0.02,
}


def best_of(run):
    weights = load_file(next(Path(run, "best").glob("*.safetensors")))
    return json.loads(Path(run, "best", "evaluation.json").read_text()), weights


def loss_of(folder, examples):
    with tetherlm.Trainer(folder, reference=False, device="cpu") as trainer:
        return -torch.cat([one for (one,) in trainer.logprobs(trainer.encode(examples))]).mean().item()


@pytest.mark.parametrize("kind", ["every weight", "lora", "lora with token rows", "experts", "sharded"])
def test_after_a_row_is_added_the_best_model_is_scored_again_and_kept(kind, inputs, tmp_path):
    options, run = OVERFITS | {"lora_r": 2 * kind.startswith("lora")}, tmp_path / "run"
    if kind == "lora with token rows":
        options["model"] = save_tiny(tmp_path / "base", chat=True, eos_token_id=0, num_hidden_layers=1)
    if kind == "experts":
        shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        options["model"] = save_tiny(tmp_path / "base", "qwen3_moe", num_hidden_layers=1, **shape)
    train(inputs, "sft", run, **options, max_steps=24)
    earlier, weights = best_of(run)
    assert 0 < earlier["step"] < 24

    longer = options | {"eval_examples": MORE, "max_steps": 26}
    if kind == "sharded":
        script = train, (inputs, "sft", run), longer | {"shard": True}
        assert in_processes(2, tmp_path, script) == [["finished"]] * 2
    else:
        assert train(inputs, "sft", run, **longer).best == best_of(run)[0]
        assert_same_weights(run, train(inputs, "sft", tmp_path / "unbroken", **longer).output_dir)
    now, kept = best_of(run)
    torch.testing.assert_close(kept, weights, rtol=0, atol=0)
    assert (now["step"], now["prompts"]) == (earlier["step"], 3)
    assert now["held_out_loss"] == pytest.approx(loss_of(run / "best", MORE), abs=1e-4)


def test_it_gives_way_to_a_model_that_does_better_on_the_new_rows(inputs, tmp_path):
    earlier = train(inputs, "sft", tmp_path, **OVERFITS, max_steps=24).best
    later = train(inputs, "sft", tmp_path, **OVERFITS | {"eval_examples": EXAMPLES}, max_steps=25).best
    assert earlier["step"] < 24 and later["step"] == 25


def test_a_repaired_reward_scores_it_again_even_over_a_second_stop(inputs, tmp_path):
    run, file = tmp_path / "run", tmp_path / "reward.py"
    options = {"reward": f"{file}:flat", "eval_prompts": PROMPTS[:1], "eval_steps": 4}
    file.write_text("def flat(completions):\n    return [9] * len(completions)")
    with pytest.raises(StopError):
        train(inputs, "lora", run, **options, callback=stop_after(1))
    file.write_text(file.read_text().replace("9", "0.5"))
    with pytest.raises(StopError):
        train(inputs, "lora", run, **options, allow_changed_reward=True, callback=stop_after(2))
    result = train(inputs, "lora", run, **options)
    assert (result.best["step"], result.best["sampled"]["reward"]) == (0, 0.5)
    assert [row["sampled"]["reward"] for row in logged(run, "evals")] == [9, 0.5, 0.5]
    page = result.report.read_text()
    assert "The reward or tools changed by step 4" in page and "reward fell" not in page


def test_overwriting_the_folder_that_a_loaded_adapter_came_from_is_refused(inputs, tmp_path):
    def base():
        return AutoModelForCausalLM.from_pretrained(inputs / "model")

    options = {"eval_steps": 2, "max_steps": 3, "tokenizer": tiny_tokenizer(), "overwrite": True}
    own = get_peft_model(base(), LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    # A model that was trained in place equals what was saved of it, but may be trained there again.
    for steps in (1, 3):
        train(inputs, "sft", tmp_path, **options | {"model": own, "max_steps": steps})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    for name in ("model", "best"):
        loaded = PeftModel.from_pretrained(base(), tmp_path / name, is_trainable=True)
        with pytest.raises(InputError, match=f"would replace {tmp_path}/.*, the model that it starts from"):
            train(inputs, "sft", tmp_path, **options, model=loaded)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.safetensors")}
    other = get_peft_model(base(), LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    assert train(inputs, "sft", tmp_path, **options | {"model": other, "max_steps": 1}).metrics["step"] == 1
