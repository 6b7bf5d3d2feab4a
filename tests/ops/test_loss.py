import math
from unittest import mock

import pytest
import torch

from tetherlm.ops.advantages import reward_advantages
from tetherlm.ops.loss import Objective, row_weights

CHOICES = ["k1-reward", "k3-reward", "k3-loss", "k3-ratio-loss"]


def gradient(objective, logps, old, ref, advantages, mask):
    logps = logps.clone().requires_grad_()
    objective.loss(logps, old, ref, advantages, mask, torch.ones(len(mask)))[0].backward()
    return logps.grad


def test_k1_goes_in_the_advantages_and_not_in_the_loss():
    objective, logps, mask = Objective("k1-reward", 0.1), torch.zeros(4, 1), torch.ones(4, 1).bool()
    ref = -torch.tensor([[1.0], [2], [3], [4]])
    advantages = objective.advantages(torch.zeros(4), logps, ref, mask, mask[:, 0], 4)
    assert advantages.tolist() == pytest.approx([0.15, 0.05, -0.05, -0.15])
    assert torch.equal(gradient(objective, logps, logps, ref, advantages, mask)[:, 0], -advantages)


def test_an_unscored_row_stays_at_zero_and_out_of_both_means():
    rewards = torch.tensor([math.nan, 1, 2, 3])
    centred = reward_advantages(rewards, 4)
    assert centred.tolist() == [0, -1, 0, 1]
    logps, mask = torch.tensor([[100.0], [1], [2], [3]]), torch.ones(4, 1).bool()
    advantages = Objective("k1-reward", 0.1).advantages(centred, logps, 0 * logps, mask, ~rewards.isnan(), 4)
    assert advantages.tolist() == pytest.approx([0, -0.9, 0, 0.9])


@pytest.mark.parametrize("scale", ["none", "group", "batch"])
@pytest.mark.parametrize("reward", [0.7, 1234.567])
def test_tied_rewards_give_exactly_zero(reward, scale):
    assert not reward_advantages(torch.full((14,), reward), 7, scale).any()


def test_scaling_divides_by_the_sample_deviation():
    rewards = torch.tensor([0.0, 2, 0, 6])
    centred = torch.tensor([-1.0, 1, -3, 3])
    by_group = torch.tensor([2.0, 2, 18, 18]).sqrt()
    torch.testing.assert_close(reward_advantages(rewards, 2, "group"), centred / (by_group + 1e-4))
    torch.testing.assert_close(reward_advantages(rewards, 2, "batch"), centred / (rewards.std() + 1e-4))


@pytest.mark.parametrize("kl", CHOICES)
@pytest.mark.parametrize("log_ratio", [100, -100])
def test_a_huge_log_ratio_at_a_masked_position_leaves_the_gradient_alone(kl, log_ratio):
    logps, mask = torch.tensor([[-1.0, -2.0]]), torch.tensor([[True, False]])
    other, wild = logps + 0.1, torch.tensor([[-0.9, -2.0 - log_ratio]])
    calm = gradient(Objective(kl, 0.1), logps, other, other, torch.ones(1), mask)
    assert calm[0, 0] != 0
    assert torch.equal(gradient(Objective(kl, 0.1), logps, wild, wild, torch.ones(1), mask), calm)


def test_clipping_stops_only_the_moves_that_gain():
    objective = Objective("k1-reward", 0, epsilon=0.2, epsilon_high=0.3)
    logps = torch.tensor([[0.7, 1.25, 1.4]] * 2).log()
    arguments = logps, 0 * logps, 0 * logps, torch.tensor([1.0, -1.0]), torch.ones(2, 3).bool()
    assert gradient(objective, *arguments).flatten().tolist() == pytest.approx([-0.7, -1.25, 0, 0, 1.25, 1.4])
    assert objective.loss(*arguments, torch.ones(2))[1] == 2


def test_divisors():
    assert row_weights(torch.tensor([2, 0]), "dapo", 8).tolist() == [1 / 2, 1 / 2]
    assert row_weights(torch.tensor([0, 0]), "dapo", 8).tolist() == [1, 1]
    assert row_weights(torch.tensor([2, 8]), "dr_grpo", 16).tolist() == [1 / 32, 1 / 32]
    assert row_weights(torch.tensor([2, 8]), "grpo", 16).tolist() == [1 / 4, 1 / 16]


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("loss_type", "high", "kl"),
    [
        ("cispo", 1.1, "k3-ratio-loss"),
        ("dapo", 0.05, "k3-loss"),
        ("grpo", 0.05, "k3-ratio-loss"),
        ("dr_grpo", 0.3, "k3-loss"),
    ],
)
def test_losses_and_gradients_equal_trls_on_the_same_numbers(loss_type, high, kl, level):
    from trl import GRPOTrainer

    torch.manual_seed(0)
    logps = (-torch.rand(6, 5)).requires_grad_()
    old, ref = logps.detach() + 0.4 * torch.randn(2, 6, 5)
    mask, advantages = torch.rand(6, 5) < 0.7, torch.randn(6)
    trainer = mock.MagicMock(
        **dict.fromkeys(["use_vllm", "aux_loss_enabled", "_entropy_bonus_enabled"], False),
        **dict.fromkeys(["top_entropy_quantile", "current_gradient_accumulation_steps"], 1),
        **{"args.delta": None, "args.steps_per_generation": 1, "accelerator.num_processes": 1},
        **{"args.use_bias_correction_kl": kl == "k3-ratio-loss", "accelerator.gather": lambda values: values},
        off_policy_mask_threshold=None,
        importance_sampling_level=level,
        loss_type=loss_type,
        beta=0.1,
        epsilon_low=0.1,
        epsilon_high=high,
        max_completion_length=7,
    )
    trainer.accelerator.reduce = lambda values, **_: values
    trainer._get_per_token_logps_and_entropies.return_value = logps, logps.detach(), None
    inputs = dict.fromkeys(
        ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], torch.ones(6, 5).long()
    )
    inputs |= {"tool_mask": mask.long(), "advantages": advantages, "num_items_in_batch": mask.sum()}
    expected = GRPOTrainer._compute_loss(
        trainer, None, inputs | {"old_per_token_logps": old, "ref_per_token_logps": ref}
    )
    objective = Objective(kl, 0.1, 0.1, high, loss_type == "cispo", level == "sequence")
    loss, clipped = objective.loss(logps, old, ref, advantages, mask, row_weights(mask.sum(1), loss_type, 7))
    assert 0 < clipped < mask.sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one, logps) for one in (loss, expected)))
