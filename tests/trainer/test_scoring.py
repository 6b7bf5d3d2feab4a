"""Random trees and masks under random plans, against the stock forward of each episode alone."""

from contextlib import closing
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.comparing import assert_close, episodes_of, expected_logps, routed
from tests.tiny import HYBRID, tiny_model
from tetherlm.distributed.world import World
from tetherlm.memory.plan import Plan
from tetherlm.ops.episode import Episode
from tetherlm.trainer.micro_batches import micro_batches
from tetherlm.trainer.optimizer import AdamOptions, Optimizer
from tetherlm.trainer.scoring import Scorer

# Few tokens, so that prefixes often meet, also across a prompt's end.
TOKENS = st.integers(4, 6)
TURNS = st.lists(st.tuples(TOKENS, st.booleans()), min_size=1, max_size=7).filter(
    lambda turns: any(dict(turns).values())
)
GROUPS = st.lists(
    st.tuples(st.lists(TOKENS, min_size=1, max_size=6), st.lists(TURNS, min_size=1, max_size=3)),
    min_size=1,
    max_size=3,
)
SIZES = st.sampled_from([1, 5, 12, 1000])
PLANS = st.builds(Plan, st.just(1), SIZES, SIZES, SIZES, st.sampled_from([1, 2**20]))


@cache
def model_of(family):
    # Gemma 2 has windows and both caps, Qwen3.5 recurrent layers, and Bloom takes the plain path.
    return routed(tiny_model(family, **HYBRID if family == "qwen3_5_text" else {}))


def coupled(index, logprobs):
    """A loss in which each episode's gradient depends on the others of its group."""
    return (index - 1.5) * torch.stack([one.sum() for one in logprobs]).logsumexp(0)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text", "bloom"])
@settings(max_examples=20)
@given(GROUPS, PLANS, st.sets(st.integers(1, 2)))
def test_log_probs_and_gradients_equal_the_stock_forward(family, drawn, plan, no_grad):
    model, seen, no_grad = model_of(family), {}, {index for index in no_grad if index < len(drawn)}
    groups = [
        [Episode(prompt, *zip(*turns, strict=True)) for turns in completions] for prompt, completions in drawn
    ]
    expected = [[expected_logps(model.module, [episode], 0.8) for episode in group] for group in groups]
    losses, weights = [coupled(*pair) for pair in enumerate(expected)], list(model.module.parameters())
    trained = sum(loss for index, loss in enumerate(losses) if index not in no_grad)
    theirs = torch.cat(
        [one.flatten() for one in torch.autograd.grad(trained, weights, materialize_grads=True)]
    )

    def noting(index, logprobs):
        seen[index] = torch.cat(logprobs)
        return coupled(index, logprobs)

    named = dict(model.module.named_parameters())
    with closing(Optimizer(named, dict(named), World(model.device), AdamOptions(0.0))) as optimizer:
        totals = Scorer(model, None, groups, 0.8, plan).backward(noting, no_grad)
        assert (optimizer.gradient - theirs).norm() < 1e-4 * max(1, theirs.norm())
    assert totals.loss == pytest.approx(sum(losses).item(), abs=1e-3)
    with mock.patch.object(model, "hidden", wraps=model.hidden) as hidden:
        scored = Scorer(model, None, groups, 0.8, plan).logprobs()
    for index, group in enumerate(expected):
        assert_close(seen[index], torch.cat(group))
        assert_close(torch.cat(scored[index]), torch.cat(group))
    if model.route.fast and not no_grad:
        assert totals.computed_tokens == sum(len(call.args[0]) for call in hidden.call_args_list)


@given(GROUPS, PLANS)
def test_every_episode_is_in_one_micro_batch_and_only_a_group_too_large_is_split(groups, plan):
    model, episodes, members = model_of("gemma2"), [], []
    for prompt, completions in groups:
        members.append(set(range(len(episodes), len(episodes) + len(completions))))
        episodes += [Episode(prompt, *zip(*turns, strict=True)) for turns in completions]
    batches = micro_batches(model, episodes, members, plan)
    assert sorted(index for batch in batches for index in batch.members) == list(range(len(episodes)))
    largest = max(plan.split_above, plan.micro_batch_tokens, plan.checkpoint_above)
    for batch in batches:
        assert model.computed_tokens([episodes[index] for index in batch.members]) <= batch.tokens
        assert batch.tokens <= largest or len(batch.members) == 1
        if batch.has_whole_groups:
            assert all(group <= set(batch.members) for group in members if group & set(batch.members))


@pytest.mark.parametrize(
    ("checkpoint_above", "split_above", "passes"), [(4000, 4000, 1), (1000, 4000, 1), (900, 900, 4)]
)
def test_a_long_shared_prefix_is_repeated_only_when_memory_forces_it(checkpoint_above, split_above, passes):
    episodes = episodes_of(*(([4] * 800 + [row] * 40, [[5, 6], [7, 8]]) for row in range(10, 18)))
    groups = [[index, index + 1] for index in range(0, 16, 2)]
    batches = micro_batches(
        model_of("gemma2"), episodes, groups, Plan(1, 500, checkpoint_above, split_above, 1)
    )
    assert len(batches) == passes
    assert sum(batch.tokens for batch in batches) == passes * 800 + 8 * 42
