"""Random trees and masks under random plans, against the stock forward of each episode alone."""

from contextlib import closing
from functools import cache
from types import SimpleNamespace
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
from tetherlm.trainer.optimizer import Adam, Optimizer, Schedule
from tetherlm.training.learner import Learner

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


class Weighted:
    """Each episode's log-probs, times a factor of its own."""

    temperature = 0.8

    def __init__(self, episodes, without_gradient):
        self._episodes, self._without_gradient, self._logps = episodes, without_gradient, {}

    def begin(self, passes):
        self._logps = {}

    def has_gradient(self, index):
        return index not in self._without_gradient

    def __call__(self, batch, scores):
        counts = [self._episodes[index].sampled_count for index in batch.members]
        own = dict(zip(batch.members, scores.logps.split(counts), strict=True))
        self._logps |= own
        return sum((index - 1.5) * logps.sum() for index, logps in own.items())

    def report(self):
        return self._logps


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text", "bloom"])
@settings(max_examples=20)
@given(GROUPS, PLANS, st.sets(st.integers(1, 8)))
def test_log_probs_and_gradients_equal_the_stock_forward(family, groups, plan, without_gradient):
    model, episodes, members = model_of(family), [], []
    for prompt, completions in groups:
        members.append(range(len(episodes), len(episodes) + len(completions)))
        episodes += [Episode.of(prompt, *zip(*turns, strict=True)) for turns in completions]
    expected = [expected_logps(model.module, [episode], 0.8) for episode in episodes]
    loss = sum(
        (index - 1.5) * logps.sum() for index, logps in enumerate(expected) if index not in without_gradient
    )
    weights, world = dict(model.module.named_parameters()), World(model.device)
    gradient = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)

    planner = SimpleNamespace(within=lambda _, work: work(plan))
    with closing(Optimizer(dict(model.module.named_parameters()), weights, world, Adam(0.0))) as optimizer:
        learner = Learner(model, optimizer, Schedule(0.0, "constant", 0, 1), planner, world)
        with mock.patch.object(model, "hidden", wraps=model.hidden) as hidden:
            update = learner.step(episodes, members, Weighted(episodes, without_gradient))
        ours, theirs = (
            torch.cat([one.flatten() for one in parts])
            for parts in ([w.grad for w in weights.values()], gradient)
        )
    assert (ours - theirs).norm() < 1e-4 * max(1, theirs.norm())
    assert_close(torch.cat([update.reports[0][index] for index in range(len(episodes))]), torch.cat(expected))
    if model.route.fast:
        assert update.computed_tokens == sum(len(call.args[0]) for call in hidden.call_args_list)


@given(GROUPS, PLANS)
def test_every_episode_is_in_one_micro_batch_and_only_a_group_too_large_is_split(groups, plan):
    model, episodes, members = model_of("gemma2"), [], []
    for prompt, completions in groups:
        members.append(set(range(len(episodes), len(episodes) + len(completions))))
        episodes += [Episode.of(prompt, *zip(*turns, strict=True)) for turns in completions]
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
