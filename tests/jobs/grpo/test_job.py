"""Whole GRPO runs on tiny models."""

import gc
import json
from collections import Counter
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

from tests.jobs.grpo.given_rollout import nearby
from tests.tiny import save_tiny, stock_logps, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, logged, saved_weights, tune
from tetherlm import TetherError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def record(folder):
    return json.loads((folder / "run.json").read_text())


def rows_by_step(folder):
    steps = {}
    for sample in logged(folder, "samples"):
        steps.setdefault(sample["step"], Counter())[sample["row"]] += 1
    return list(steps.values())


def assert_kl_starts_at_zero(folder):
    """And that it leaves 0, so the reference is not simply the policy."""
    assert [line["kl"] == 0 for line in logged(folder)] == [True, False, False]
    assert all(one["logprob"] == one["ref_logprob"] for one in logged(folder, "samples") if one["step"] == 1)


@pytest.mark.parametrize("options", [{}, {"lora_r": 4, "kl": "k3-ratio-loss", "scale_rewards": "group"}])
def test_reward_rises(model, tmp_path, options):
    result = tune(
        model, tmp_path, max_steps=20, learning_rate=5e-3, beta=0.001, eval_prompts=["b", "9 z"], **options
    )
    rewards = [line["reward"] for line in logged(tmp_path)]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.25
    assert result.after["sampled"]["reward"] > result.before["sampled"]["reward"] + 0.25


@pytest.mark.parametrize(
    ("family", "dropout", "path"),
    [
        ("llama", {"attention_dropout": 0.5}, "fast"),
        ("gpt2", {"attn_pdrop": 0.5, "resid_pdrop": 0.5, "embd_pdrop": 0.5}, "fast"),
        ("bloom", {"attention_dropout": 0.5, "hidden_dropout": 0.5}, "plain"),
    ],
)
def test_kl_starts_at_zero_whatever_the_dropout(tmp_path, family, dropout, path):
    tune(tiny_model(family, **dropout).train(), tmp_path, tokenizer=tiny_tokenizer())
    assert record(tmp_path)["path"].startswith(path)
    assert_kl_starts_at_zero(tmp_path)


def test_the_reference_of_a_model_changed_in_memory_is_that_model(model, tmp_path):
    changed = nearby(tiny_model().from_pretrained(model))
    tune(nearby(changed, 0), tmp_path)
    assert_kl_starts_at_zero(tmp_path)
    last = logged(tmp_path, "samples")[-1]
    stock = stock_logps(changed, last["prompt_ids"], last["completion_ids"]).sum().item()
    assert last["ref_logprob"] == pytest.approx(stock, abs=1e-4)


def test_kl_starts_at_zero_with_a_new_adapter_and_again_with_that_adapter_trained(model, tmp_path):
    adapter = tune(model, tmp_path / "new", lora_r=4).model_dir
    assert_kl_starts_at_zero(tmp_path / "new")
    tune(adapter, tmp_path / "trained")
    assert_kl_starts_at_zero(tmp_path / "trained")


@pytest.mark.parametrize(
    ("reward", "options"),
    [
        (0.7, {}),
        (1234.567, {}),
        (0.7, {"lora_r": 4}),
        (1234.567, {"kl": "k3-ratio-loss", "scale_rewards": "group"}),
        (0.7, {"kl": "k3-loss", "scale_rewards": "batch"}),
    ],
)
def test_tied_rewards_move_no_weight_and_get_a_warning(model, tmp_path, reward, options):
    tune(
        model, tmp_path, reward=lambda completions: [reward] * len(completions), num_generations=7, **options
    )
    assert {sample["advantage"] for sample in logged(tmp_path, "samples")} == {0}
    assert {line["grad_norm"] for line in logged(tmp_path)} == {0}
    assert any("no signal" in warning for warning in record(tmp_path)["warnings"])
    if "lora_r" not in options:
        start = load_file(f"{model}/model.safetensors")
        torch.testing.assert_close(saved_weights(tmp_path), start, rtol=0, atol=0)


def test_fewer_prompts_than_a_step_still_train(model, tmp_path):
    tune(model, tmp_path, prompts=PROMPTS[:2], prompts_per_step=16, max_steps=None)
    assert rows_by_step(tmp_path) == [{0: 4, 1: 4}]
    assert not torch.equal(saved_weights(tmp_path)["lm_head.weight"], tiny_model().lm_head.weight)


@pytest.mark.parametrize("length", [{"max_steps": 6}, {"max_steps": None, "num_train_epochs": 2}])
def test_each_prompt_comes_once_an_epoch_and_the_last_step_is_short(model, tmp_path, length):
    tune(model, tmp_path, **length)
    steps = rows_by_step(tmp_path)
    assert [len(rows) for rows in steps] == [3, 3, 1] * 2
    assert sum(steps[:3], Counter()) == sum(steps[3:], Counter()) == dict.fromkeys(range(7), 4)
    assert steps[:3] != steps[3:]
    assert [line["epoch"] for line in logged(tmp_path)][2::3] == [1, 2]


def test_a_prompt_gets_new_samples_each_time_and_the_seed_decides_them(model, tmp_path):
    completions = []
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        tune(model, tmp_path / name, prompts=["a", "a"], max_steps=2, learning_rate=0, seed=seed)
        completions.append([tuple(one["completion_ids"]) for one in logged(tmp_path / name, "samples")])
    assert completions[0] == completions[1] != completions[2]
    assert len(set(completions[0])) == 16


def test_a_reused_rollout_is_sampled_and_rewarded_once(model, tmp_path):
    calls = []

    def counted(completions, trainer_state):
        calls.append((trainer_state.global_step, trainer_state.max_steps))
        return list(map(len, completions))

    tune(model, tmp_path, reward=counted, max_steps=None, num_iterations=2)
    assert calls == [(0, 6), (2, 6), (4, 6)]
    assert sum(rows_by_step(tmp_path), Counter()) == dict.fromkeys(range(7), 4)
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("lora_r", "rate"), [(0, 1e-6), (4, 1e-5)])
def test_the_default_learning_rate(model, tmp_path, lora_r, rate):
    assert (
        tune(model, tmp_path, lora_r=lora_r, learning_rate=None, max_steps=1).metrics["learning_rate"] == rate
    )


@pytest.mark.parametrize(("kl", "scale"), [("k1-reward", "group"), ("k3-reward", "batch")])
def test_scaling_with_the_kl_in_the_reward_is_refused_with_the_ways_out(model, tmp_path, kl, scale):
    with pytest.raises(TetherError, match=r"erases beta.*scale_rewards='none'.*k3-ratio-loss.*beta=0"):
        tune(model, tmp_path / "run", kl=kl, scale_rewards=scale)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "warns"), [({"kl": "k3-reward"}, True), ({"kl": "k3-reward", "beta": 0}, False), ({}, False)]
)
def test_k3_in_the_reward_warns(model, tmp_path, options, warns):
    tune(model, tmp_path, max_steps=1, **options)
    assert any("known to collapse" in warning for warning in record(tmp_path)["warnings"]) == warns


def test_a_finished_run_frees_its_models_without_waiting_for_the_garbage_collector(model, tmp_path):
    def live_weights():
        return sum(type(thing) is torch.nn.Parameter for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = live_weights()
        tune(model, tmp_path, max_steps=1)
        assert live_weights() <= before
    finally:
        gc.enable()
