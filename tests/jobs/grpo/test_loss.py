"""The trainer's gradient on given rollouts, against the stock forward and the TRL drop-in."""

import math
from unittest import mock

import pytest
import torch

from tests.jobs.grpo.given_rollout import (
    TOKENIZER,
    Given,
    assert_same_gradient,
    flat,
    gradient_of,
    model_with,
    nearby,
    run_on,
)
from tests.tiny import END, stock_logps, tiny_model
from tetherlm.memory.plan import Plan
from tetherlm.models.forward import layers
from tetherlm.models.forward.language_model import LanguageModel

CHOICES = ["k1-reward", "k3-reward", "k3-loss", "k3-ratio-loss"]
# Four groups of two, or with two prompts, two groups of four. The third and sixth were cut off.
COMPLETIONS = [
    [5, END],
    [6, 7, 8, END],
    [9, 10, 11, 12, 13],
    [END],
    [14, 15, END],
    [16, 17, 18, 19, 20],
    [21, 22, 23, 24, END],
    [25, END],
]
UNEQUAL = Given([[4, 5, 6], [7]], COMPLETIONS, [0.0, 1.0, 0.5, 2.0, 1.0, 0.0, 3.0, 0.25])
UNSCORED = UNEQUAL._replace(rewards=[0.0, None, 0.5, 2.0, None, None, 3.0, None])
LARGE = 10**6


def policy_gradient(policy, given, advantages, divisor):
    rows = zip(given.rows(), advantages, strict=True)
    return gradient_of(-sum(value * stock_logps(policy, *row).sum() for row, value in rows) / divisor, policy)


def with_k1_sums(sums, rewards):
    tokens = range(4, 4 + len(sums))
    policy = model_with({token: k1 - 8 for token, k1 in zip(tokens, sums, strict=True)})
    return (
        Given([[4]], [[token] for token in tokens], rewards),
        model_with(dict.fromkeys(tokens, -8)),
        policy,
    )


def test_k1_goes_in_the_advantages_and_not_in_the_loss():
    given, reference, policy = with_k1_sums([1, 2, 3, 4], [1.0] * 4)
    outcome, expected = run_on(given, reference, policy), [0.15, 0.05, -0.05, -0.15]
    assert outcome.advantages == pytest.approx(expected, abs=1e-6)
    assert outcome.metrics["kl"] == pytest.approx(2.5)
    assert_same_gradient(outcome.gradient, policy_gradient(policy, given, expected, 4))


@pytest.mark.parametrize(("beta", "expected"), [(0, [0, -1, 0, 1]), (0.1, [0, -0.9, 0, 0.9])])
def test_an_unscored_row_stays_at_zero_and_out_of_both_means(beta, expected):
    given, reference, policy = with_k1_sums([7, 1, 2, 3], [None, 1, 2, 3])
    outcome = run_on(given, reference, policy, beta=beta)
    assert outcome.advantages == pytest.approx(expected, abs=1e-6)
    assert outcome.advantages[0] == 0
    assert outcome.metrics["reward"] == 2
    assert_same_gradient(outcome.gradient, policy_gradient(policy, given, expected, 4))


@pytest.mark.parametrize(("kl", "sign"), [("k1-reward", 1), *((kl, -1) for kl in CHOICES[1:])])
def test_a_log_ratio_of_100_at_a_masked_position_leaves_the_gradient_alone(kl, sign):
    given = Given([[4]], [[5, END], [6, END], [7, 7]], [1.0, 0.0, 0.5])
    policy = model_with({5: -2, 6: -3, 7: -60 + 50 * sign})
    wild, calm = (
        run_on(given, model_with({5: -3, 6: -2.5, 7: logp}), policy, kl=kl, mask_truncated_completions=True)
        for logp in (-60 - 50 * sign, -60 + 50 * sign)
    )
    assert wild.samples[2]["logprob"] - wild.samples[2]["ref_logprob"] == pytest.approx(200 * sign)
    assert_same_gradient(wild.gradient, calm.gradient)


def test_dapo_divides_by_the_tokens_that_are_not_masked():
    policy, options = tiny_model(), {"loss_type": "dapo", "mask_truncated_completions": True}
    given = Given([[4]], [[5, END], [6] * 8], [1.0, 0.0])
    expected = policy_gradient(policy, given, [0.5, 0], 2)
    assert_same_gradient(run_on(given, policy, **options).gradient, expected)


@pytest.mark.parametrize(("loss_type", "kl"), [("dapo", "k1-reward"), ("grpo", "k3-loss")])
def test_with_every_row_masked_the_gradient_is_zero_and_the_logs_finite(loss_type, kl):
    given, reference = Given([[4]], [[5] * 8, [6] * 8], [1.0, 0.0]), tiny_model()
    options = {"loss_type": loss_type, "kl": kl, "mask_truncated_completions": True}
    outcome = run_on(given, reference, nearby(reference), **options)
    assert not flat(outcome.gradient).any()
    assert all(math.isfinite(value) for value in outcome.metrics.values())


@pytest.mark.parametrize(
    ("family", "kl"), [("llama", "k1-reward"), ("llama", "k3-ratio-loss"), ("bloom", "k1-reward")]
)
def test_every_plan_gives_the_same_gradient(family, kl):
    """Llama takes the fast path, and Bloom the plain one."""
    reference = tiny_model(family)
    policy, given = nearby(reference), UNEQUAL._replace(rewards=[0.0, None, *UNEQUAL.rewards[2:]])
    plans = {
        "all at once": Plan(8, LARGE, LARGE, LARGE, LARGE),
        "a group at a time, checkpointed, in small tiles": Plan(8, 1, 1, LARGE, 100),
        "a row at a time": Plan(8, 1, LARGE, 1, LARGE),
        "a few rows at a time, checkpointed": Plan(8, LARGE, 1, 9, LARGE),
    }
    outcomes, sizes, checkpointed = [], [], []
    for plan in plans.values():
        with (
            mock.patch.object(
                LanguageModel, "score", autospec=True, side_effect=LanguageModel.score
            ) as score,
            mock.patch.object(layers, "checkpoint", wraps=layers.checkpoint) as checkpoint,
        ):
            outcomes.append(run_on(given, reference, policy, plan=plan, kl=kl))
        sizes.append(len(score.call_args.args[1]))
        checkpointed.append(checkpoint.call_count)
    assert sizes[:3] == [8, 4, 1] and sizes[3] < 4
    assert checkpointed[1] > checkpointed[0]
    for outcome in outcomes[1:]:
        assert_same_gradient(outcome.gradient, outcomes[0].gradient)
        assert outcome.advantages == pytest.approx(outcomes[0].advantages, abs=1e-5)
        same_tokens = {"computed_tokens": outcomes[0].metrics["computed_tokens"]}
        assert outcome.metrics | same_tokens == pytest.approx(outcomes[0].metrics, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_the_gradient_is_that_of_the_stock_forward_with_the_kl_taken_from_the_rewards(family):
    reference = tiny_model(family)
    policy = nearby(reference)
    k1 = [(stock_logps(policy, *row) - stock_logps(reference, *row)).sum().item() for row in UNEQUAL.rows()]
    penalised = (torch.tensor(UNEQUAL.rewards) - 0.1 * torch.tensor(k1)).view(2, 4)
    advantages = (penalised - penalised.mean(1, keepdim=True)).flatten()
    expected = policy_gradient(policy, UNEQUAL, advantages, 8 * 5)
    assert_same_gradient(run_on(UNEQUAL, reference, policy).gradient, expected)


MASKED = {"mask_truncated_completions": True}


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize(
    ("given", "options"),
    [
        *((UNEQUAL, {"kl": kl, "temperature": 0.7}) for kl in CHOICES),
        *((UNSCORED, {"kl": kl, "loss_type": "dapo", **MASKED}) for kl in ("k1-reward", "k3-loss")),
        (UNEQUAL, {"loss_type": "grpo", **MASKED}),
        (UNSCORED, {}),
        (UNEQUAL, {"kl": "k3-loss", "loss_type": "grpo", "scale_rewards": "group"}),
        (UNSCORED, {"kl": "k3-ratio-loss", "scale_rewards": "batch"}),
        (UNSCORED, {"beta": 0.0, "loss_type": "dapo", "scale_rewards": "group"}),
    ],
)
def test_the_gradient_equals_the_drop_ins(given, options):
    from tests.trl.fixed_rollout import drop_in_gradient

    reference = tiny_model()
    policy, options = nearby(reference), {"beta": 0.3, "max_completion_length": 5} | options
    expected = drop_in_gradient(policy, reference, TOKENIZER, *given[:3], **options)
    assert_same_gradient(run_on(given, reference, policy, **options).gradient, expected)


@pytest.mark.parametrize(("high", "plan"), [(None, None), (0.3, Plan(8, 1, LARGE, 1, LARGE))])
def test_a_reused_rollout_is_clipped_against_the_policy_that_sampled_it(high, plan):
    reference = tiny_model()
    sampler, later = nearby(reference, 0.01), nearby(reference, 0.03)
    first = run_on(UNEQUAL, reference, sampler)
    options = {"num_iterations": 2, "epsilon": 0.1, "epsilon_high": high, "plan": plan}
    outcome = run_on(UNEQUAL, reference, reference, sampler, later, **options)

    loss = clipped = 0
    for row, advantage in zip(UNEQUAL.rows(), first.advantages, strict=True):
        ratio = (stock_logps(later, *row) - stock_logps(sampler, *row).detach()).exp()
        loss -= torch.minimum(ratio * advantage, ratio.clamp(0.9, 1 + (high or 0.1)) * advantage).sum() / 40
        clipped += (ratio > 1 + (high or 0.1) if advantage > 0 else ratio < 0.9).sum().item()
    assert 0 < outcome.metrics["clip_share"] == clipped / sum(map(len, COMPLETIONS)) < 1
    assert outcome.metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradient(outcome.gradient, gradient_of(loss, later))


def test_at_beta_0_groups_with_no_advantage_get_no_backward_pass():
    given, score, trained = (
        UNEQUAL._replace(rewards=[0.0, 1.0, 2.0, 1.0] + [3.0] * 4),
        LanguageModel.score,
        [],
    )

    def noting(model, episodes, *rest):
        trained.extend(episodes * torch.is_grad_enabled())
        return score(model, episodes, *rest)

    with mock.patch.object(LanguageModel, "score", noting):
        outcome = run_on(given, tiny_model(), beta=0)
    assert sorted(list(one.completion_ids) for one in trained) == sorted(given.completions[:4])
    assert_same_gradient(
        outcome.gradient, policy_gradient(tiny_model(), given, [-1, 0, 1, 0, 0, 0, 0, 0], 8 * 5)
    )
    assert all(sample["logprob"] < 0 for sample in outcome.samples)
