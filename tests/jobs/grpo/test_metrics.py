"""What metrics.jsonl and samples.jsonl hold, and the warnings."""

import json
import logging
from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.tiny import END, save_tiny, stock_logps, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, digit_share, logged, tune
from tetherlm.jobs.on_policy.warnings import MetricWarnings

TEMPERATURE, BETA = 0.8, 0.2
OPTIONS = {
    "reward": [digit_share, "finished"],
    "reward_weights": [2, 0.5],
    "temperature": TEMPERATURE,
    "beta": BETA,
    "max_completion_length": 24,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def second_step(model, tmp_path_factory):
    """The policy that took step 2, and that step's line of metrics and lines of samples."""
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    policy = AutoModelForCausalLM.from_pretrained(tune(model, one, max_steps=1, **OPTIONS).model_dir)
    tune(model, two, max_steps=2, **OPTIONS)
    metrics = json.loads((two / "metrics.jsonl").read_text().splitlines()[1])
    return policy, metrics, [sample for sample in logged(two, "samples") if sample["step"] == 2]


def in_groups(values):
    return [values[start : start + 4] for start in range(0, len(values), 4)]


def objectives(samples):
    return [one["reward"] - BETA * (one["logprob"] - one["ref_logprob"]) for one in samples]


def test_samples_match_the_prompts_the_rewards_and_the_stock_forward(second_step):
    policy, _, samples = second_step
    tokenizer, reference = tiny_tokenizer(), tiny_model()
    assert len(samples) == 12 and {sample["finished"] for sample in samples} == {True, False}
    for sample in samples:
        prompt, ids = sample["prompt_ids"], sample["completion_ids"]
        assert sample["prompt"] == PROMPTS[sample["row"]]["prompt"] == tokenizer.decode(prompt)
        assert sample["completion"] == tokenizer.decode(ids, skip_special_tokens=True)
        assert sample["finished"] == (ids[-1] == END) and END not in ids[:-1]
        share = digit_share([sample["completion"]])[0]
        assert sample["rewards"] == {"digit_share": share, "finished": sample["finished"]}
        assert sample["reward"] == pytest.approx(2 * share + 0.5 * sample["finished"])
        for name, scorer in (("logprob", policy), ("ref_logprob", reference)):
            stock = stock_logps(scorer, prompt, ids, TEMPERATURE).sum().item()
            assert sample[name] == pytest.approx(stock, abs=1e-4)
    centred = [value - fmean(group) for group in in_groups(objectives(samples)) for value in group]
    assert [sample["advantage"] for sample in samples] == pytest.approx(centred, abs=1e-5)


def test_metrics_follow_from_the_samples_and_the_stock_forward(second_step):
    policy, metrics, samples = second_step
    entropies, loss = [], 0
    for sample in samples:
        prompt, ids = sample["prompt_ids"], sample["completion_ids"]
        logits = policy(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
        loss -= sample["advantage"] * stock_logps(policy, prompt, ids, TEMPERATURE).sum() / (12 * 24)
    rewards = [sample["reward"] for sample in samples]
    sequences = [sample["prompt_ids"] + sample["completion_ids"] for sample in samples]
    expected = {
        "step": 2,
        "epoch": 2 / 3,
        "reward": fmean(rewards),
        "reward_std": fmean(map(stdev, in_groups(rewards))),
        "rewards/finished": fmean(sample["finished"] for sample in samples),
        "kl": fmean(sample["logprob"] - sample["ref_logprob"] for sample in samples),
        "beta": BETA,
        "objective": fmean(objectives(samples)),
        "objective_spread": fmean(map(stdev, in_groups(objectives(samples)))),
        "entropy": fmean(entropies),
        "completion_length": fmean(len(sample["completion_ids"]) for sample in samples),
        "truncated_share": fmean(not sample["finished"] for sample in samples),
        "no_signal_share": fmean(len(set(group)) == 1 for group in in_groups(rewards)),
        "computed_tokens": len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids))}),
        "clip_share": 0,
        "sampler_gap": 0,
        "grad_norm": torch.nn.utils.get_total_norm(torch.autograd.grad(loss, policy.parameters())).item(),
        "learning_rate": 1e-3,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    phases = [metrics[f"{phase}_seconds"] for phase in ("rollout", "reward", "update")]
    assert min(phases) > 0 and metrics["seconds"] >= sum(phases)


def test_what_does_not_apply_is_null(model, tmp_path):
    tune(model, tmp_path, beta=0, max_steps=1, reward=lambda completions: [None] * len(completions))
    (metrics,), sample = logged(tmp_path), logged(tmp_path, "samples")[0]
    assert [metrics[name] for name in ("kl", "reward", "reward_std", "objective")] == [None] * 4
    assert (sample["ref_logprob"], sample["reward"], sample["advantage"]) == (None, None, 0)


@pytest.mark.parametrize(("count", "kept", "prompts"), [(0, 0, 0), (2, 2, 2), (5, 5, 3), (99, 12, 3)])
def test_kept_samples_come_from_as_many_prompts_as_they_can(model, tmp_path, count, kept, prompts):
    tune(model, tmp_path, max_steps=1, log_samples=count)
    samples = logged(tmp_path, "samples") if (tmp_path / "samples.jsonl").exists() else []
    assert (len(samples), len({sample["row"] for sample in samples})) == (kept, prompts)


def test_what_a_reward_logs_is_kept_and_replaces_nothing(model, tmp_path):
    def talkative(completions, log_metric, log_extra):
        for name in ("mine", "kl", "step"):
            log_metric(name, np.float32(7))
        log_extra("size", np.array([len(text) for text in completions]))
        log_extra("reward", ["why"] * len(completions))
        return digit_share(completions)

    tune(model, tmp_path, reward=talkative, max_steps=1, num_iterations=2)
    (metrics,), sample = logged(tmp_path), logged(tmp_path, "samples")[0]
    assert [metrics[name] for name in ("mine", "logged/kl", "logged/step", "kl", "step")] == [7, 7, 7, 0, 1]
    assert (sample["size"], sample["logged/reward"]) == (len(sample["completion"]), "why")


def test_a_run_whose_completions_are_cut_off_says_so_once(model, tmp_path):
    tune(model, tmp_path, max_completion_length=3, max_steps=7, num_generations=8)
    (warning,) = json.loads((tmp_path / "run.json").read_text())["warnings"]
    assert "cut off" in warning and "--max-completion-length" in warning


@pytest.mark.parametrize(
    ("shares", "warned_at"),
    [([1] * 9, [5]), ([1, 1], [2]), ([1, 1, 1, 0, 1, 1, 1], []), ([0, 0, 1, 1, 1, 1, 1, 1], [7])],
)
def test_a_warning_needs_five_bad_steps_or_a_whole_short_run(caplog, shares, warned_at):
    health, steps = MetricWarnings(torch.float32, "number"), []
    for step, share in enumerate(shares, 1):
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            health.observe(
                {"no_signal_share": share, "truncated_share": 0, "sampler_gap": 0}, step == len(shares)
            )
        steps += [step] * len(caplog.records)
    assert steps == warned_at


@pytest.mark.parametrize(
    ("dtype", "gap", "warns"),
    [(torch.float32, 2e-5, False), (torch.float32, 0.02, True), (torch.bfloat16, 0.02, False)],
)
def test_a_sampler_gap_far_above_rounding_gets_a_warning(caplog, dtype, gap, warns):
    MetricWarnings(dtype).observe(
        {"no_signal_share": 0, "truncated_share": 0, "sampler_gap": gap}, last_step=True
    )
    assert ("by 0.02 a token (sampler_gap)" in caplog.text) == warns == bool(caplog.records)
