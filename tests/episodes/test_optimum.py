"""Two turns with an environment that answers deterministically: the optimum is known over whole episodes."""

from concurrent.futures import Future

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tetherlm
from tests import enumerable
from tests.enumerable import END, A, B, C
from tests.jobs.grpo.given_rollout import Given, assert_same_gradient, gradient_of, model_with, run_on
from tests.tiny import stock_logps
from tetherlm.episodes import drivers, runner
from tetherlm.rewards.calling import Worker

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '<end>' if m.role == 'assistant' }}{% endfor %}"
LIMIT = 4


class Echo:
    """It answers once: b to an empty turn, and c to any other."""

    def reset(self):
        self.has_replied = False

    def user_reply(self, message):
        if not self.has_replied:
            self.has_replied = True
            return "c" if message else "b"
        return None


def every_episode(ids=(), mask=()):
    """The rules written out again, independently: ids and mask of all that can happen."""
    for token in (END, A, B, C):
        longer, marks = (*ids, token), (*mask, 1)
        if token == END and 0 not in mask and len(longer) < LIMIT:
            longer, marks, token = (*longer, C if ids else B), (*marks, 0), None
        if token == END or len(longer) == LIMIT:
            yield longer, marks
        else:
            yield from every_episode(longer, marks)


def reward(completion_ids):
    """What pays in the second turn depends on the reply, and so on the first turn."""
    best = {(A, END, C, B): 1.0, (B, END, C, B): 0.7, (END, B, A): 0.7}
    return [best.get(tuple(ids)) or best.get(tuple(ids[:3]), 0.0) for ids in completion_ids]


@torch.no_grad()
def log_probabilities(model, episodes):
    return torch.stack([(stock_logps(model, [C], ids) * torch.tensor(mask)).sum() for ids, mask in episodes])


def at_once(work):
    future = Future()
    future.set_result(work())
    return future


def test_training_ends_at_the_optimum_over_whole_episodes(tmp_path, monkeypatch):
    # Threads would take most of the time here, and their timing would change the rounding.
    monkeypatch.setattr(Worker, "call", lambda _, function: function())
    for module in (drivers, runner):
        monkeypatch.setattr(module, "in_background", at_once)
    episodes, beta = list(every_episode()), 0.25
    start = log_probabilities(enumerable.model(), episodes)
    assert start.exp().sum().item() == pytest.approx(1)
    optimum = (start + torch.tensor(reward([ids for ids, _ in episodes])) / beta).softmax(0)
    assert (start.exp() - optimum).abs().sum() / 2 > 0.4

    tokenizer = AutoTokenizer.from_pretrained(enumerable.save_reference(tmp_path / "reference"))
    tokenizer.chat_template = TEMPLATE
    options = {
        "max_completion_length": LIMIT,
        "beta": beta,
        "max_steps": 220,
        "learning_rate": 5e-3,
        "chat": "on",
    }
    result = tetherlm.train_grpo(
        model=tmp_path / "reference",
        tokenizer=tokenizer,
        prompts=["c"] * 8,
        reward=reward,
        environment_factory=Echo,
        output_dir=tmp_path / "run",
        **enumerable.SETTINGS | options,
    )
    trained = log_probabilities(AutoModelForCausalLM.from_pretrained(result.model_dir), episodes)
    distance = (trained.exp() - optimum).abs().sum().item() / 2
    print(f"Distance from the optimum: {distance:.3f}")
    assert distance < 0.05


def test_inserted_tokens_add_no_kl_and_the_first_token_after_them_gets_its_gradient():
    given = Given([[4]], [[5, 6, 6, 7], [5, 6, 6, 8]], [1.0, 0.0], mask=[1, 0, 0, 1])
    policy, reference = (model_with(dict.fromkeys(range(5, 9), logp)) for logp in (-3, -4))
    outcome = run_on(given, reference, policy)
    assert outcome.metrics["kl"] == pytest.approx(2)
    last = [stock_logps(policy, *row)[-1] for row in given.rows()]
    assert_same_gradient(outcome.gradient, gradient_of((last[1] - last[0]) / 2 / 8, policy))
