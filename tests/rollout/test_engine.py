import itertools
from collections import Counter

import pytest
import torch

from tests.models.comparing import (
    PROMPTS,
    TILE,
    assert_close,
    assert_sampled_as_stock,
    engine_for,
    episodes_of,
    expected_logps,
    ids_of,
    play_turns,
    routed,
    starts,
)
from tests.tiny import END, HYBRID, stock_logps, tiny_model, tiny_tokenizer
from tetherlm.errors import RunError
from tetherlm.memory.costs import cache_bytes_per_token
from tetherlm.models.forward.route import Route
from tetherlm.models.io.source import ModelSource
from tetherlm.rollout.engine import Engine
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity

# Several end ids, so that rows finish at many different steps.
RAGGED = SamplingParams(9, (END, 6, 7, 8, 9, 10))
both_paths = pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])


def on_path(module, fast):
    return routed(module, None if fast else Route("a test asked for it"))


def sample(model, wanted, sampling, **capacity):
    return engine_for(model, sampling, **capacity).complete(wanted)


def computed_by(model):
    """Gains the number of tokens of each pass."""
    computed = []
    model.stock.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: computed.append(ids[0].numel())
    )
    return computed


def bigram_model(logits):
    """A llama whose logits after token t are `logits[t]`."""
    size = len(logits)
    module = tiny_model(vocab_size=size, bos_token_id=0, rms_norm_eps=0.0)
    with torch.no_grad():
        for layer in module.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        module.model.embed_tokens.weight.copy_(torch.eye(size, 32))
        module.lm_head.weight.zero_()[:, :size] = torch.as_tensor(logits).T / 32**0.5
    return module


@both_paths
def test_every_end_id_of_the_generation_config_is_honoured(fast):
    module = bigram_model(100 * torch.eye(8)[[0, 0, 0, 4, 6, 5, 5, 0]])
    module.generation_config.eos_token_id = [1, 6]
    model = on_path(module, fast)
    end_ids = ModelSource(module, tiny_tokenizer()).end_ids()
    assert end_ids == (1, 6)
    [free] = sample(model, [([3], 0)], SamplingParams(3, ()))
    assert (free.ids, free.stop) == ([4, 6, 5], "length")
    for room in (2, 3):
        [ended] = sample(model, [([3], 0)], SamplingParams(room, end_ids))
        assert (ended.ids, ended.stop, len(ended.logps)) == ([4, 6], "end", 2)


def test_the_tokenizers_end_id_counts_too():
    module = tiny_model(eos_token_id=6)
    assert ModelSource(module, tiny_tokenizer()).end_ids() == (END, 6)


@both_paths
def test_sampler_and_loss_agree_at_temperature_one_half(fast):
    model = on_path(bigram_model([[0.0, 1.0], [0.0, 1.0]]), fast)
    group = sample(model, starts([[0]], 8), SamplingParams(1, (), 0.5))
    assert next(one.logps for one in group if one.ids == [1]) == pytest.approx([-0.127], abs=5e-4)
    assert model.score(episodes_of(([0], [[1]])), 0.5, TILE)[0].item() == pytest.approx(-0.127, abs=5e-4)


@both_paths
def test_frequencies_follow_the_softmax_whatever_the_generation_config_says(fast):
    module = tiny_model(vocab_size=3, num_hidden_layers=1)
    sequences = [list(ids) for ids in itertools.product(range(3), repeat=3)]
    shares = expected_logps(module, episodes_of(([2, 0], sequences)), 1.5).view(-1, 3).sum(1).exp().detach()
    settings = {"min_p": 0.99, "top_k": 1, "repetition_penalty": 5.0, "suppress_tokens": [2], "num_beams": 2}
    module.generation_config.update(do_sample=True, **settings)
    group = sample(
        on_path(module, fast), starts([[2, 0]], 4000), SamplingParams(3, (), 1.5), slots=4000, group_size=4000
    )
    counts = Counter(tuple(one.ids) for one in group)
    observed, expected = torch.tensor([counts[tuple(ids)] for ids in sequences]), 4000 * shares
    assert expected.min() > 2
    # The 99.9th percentile of chi-squared with 26 degrees of freedom.
    assert ((observed - expected).square() / expected).sum() < 54.1
    assert module.generation_config.min_p == 0.99


def test_ids_are_trained_as_sampled_though_their_text_is_another_token():
    he, llo, hello = 3, 4, 5
    logits = torch.zeros(6, 6)
    logits[2, he] = logits[he, llo] = 8
    model = routed(bigram_model(logits))
    [one] = sample(model, [([2], 0)], SamplingParams(2, ()))
    assert one.ids == [he, llo]
    assert_close(model.score([one.episode], 1.0, TILE)[0], logits.log_softmax(1)[[2, he], one.ids])
    assert model.score(episodes_of(([2], [[hello]])), 1.0, TILE)[0] < -8


@both_paths
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_turns_do_not_depend_on_batching_order_or_path(fast, family):
    shape = HYBRID if family == "qwen3_5_text" else {}
    wanted, sampling = [*starts(size=4), ([9, 9], 1)], SamplingParams(14, RAGGED.end_ids, 0.8)
    expected = play_turns(engine_for(routed(tiny_model(family, **shape)), sampling), wanted)
    assert_sampled_as_stock(tiny_model(family, **shape), expected)
    assert len({tuple(generation.mask) for generation in expected}) > 5
    model = on_path(tiny_model(family, **shape), fast)
    for capacity in [
        {"slots": 3, "prompt_slots": 2, "group_size": 2},
        {"prompt_slots": 1},
        {"prefill_tokens": 1},
    ][: 3 if fast else 1]:
        assert ids_of(play_turns(engine_for(model, sampling, **capacity), wanted)) == ids_of(expected)
    assert ids_of(play_turns(engine_for(model, sampling, slots=10), wanted[::-1])) == ids_of(expected)[::-1]
    assert sample(model, [], sampling) == []


@both_paths
def test_a_turn_ends_where_the_caller_says(fast):
    model = on_path(tiny_model(), fast)
    [free] = sample(model, [([4], 0)], SamplingParams(6, ()))
    [cut] = sample(model, [([4], 0)], SamplingParams(6, (), stops=lambda turn: list(turn) == free.ids[:3]))
    assert (cut.ids, cut.stop) == (free.ids[:3], "asked")


@both_paths
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_greedy_choices_equal_stock_generate(options, fast):
    twin = tiny_model()
    sampled = sample(on_path(tiny_model(), fast), starts(size=1), SamplingParams(8, (END,), **options))
    for prompt, one in zip(PROMPTS, sampled, strict=True):
        assert prompt + one.ids == twin.generate(torch.tensor([prompt]), max_new_tokens=8)[0].tolist()


def test_every_token_is_computed_once_and_an_episodes_last_never():
    model = routed(tiny_model())
    computed = computed_by(model)
    played = play_turns(engine_for(model, RAGGED), starts(size=5))
    assert not all(all(generation.mask) for generation in played)
    assert computed[0] == 6 + 1, "the second prompt is a prefix of the first"
    assert sum(computed[1:]) == sum(len(generation.ids) - 1 for generation in played)


def test_a_freed_slot_is_refilled_at_once():
    model = routed(tiny_model())
    computed = computed_by(model)
    sampled = sample(model, starts([[4, 5]], 16), RAGGED, slots=4)
    assert len({len(generation.ids) for generation in sampled}) > 3
    # The batch shrinks only when no episode is left waiting.
    assert computed[0] == 2 and computed[1:] == sorted(computed[1:], reverse=True) and computed[1] == 4


def test_the_plain_path_prefills_each_prompt_once_in_one_padded_batch():
    model = routed(tiny_model("bloom"))
    computed = computed_by(model)
    assert_sampled_as_stock(tiny_model("bloom"), sample(model, starts(PROMPTS[:2], 4), SamplingParams(3, ())))
    assert computed == [2 * 5, 8, 8, 8]


def test_a_sequence_may_fill_the_context():
    model = routed(tiny_model("gpt2", max_position_embeddings=8))
    [one] = sample(model, [([4, 5, 6], 0)], SamplingParams(5, ()))
    assert len(one.ids) == 5
    assert_close(torch.tensor(one.logps), expected_logps(model.stock, [one.episode]))


@both_paths
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_p": 0.5}])
def test_logits_that_are_not_finite_stop_the_run(options, fast):
    model = on_path(tiny_model(), fast)
    model.head.weight.data[5] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        sample(model, starts(), SamplingParams(3, (END,), **options))


def test_the_cache_holds_keys_and_values_for_each_layer_and_key_head():
    assert cache_bytes_per_token(routed(tiny_model())) == 2 * 2 * 2 * 8 * 4


def turn_after(rollout, prompt, key, params=None):
    generation = rollout.submit(prompt, key, params)
    while not generation.stop:
        rollout.collect()
    rollout.finish(generation, keep_cache=True)
    return generation


@pytest.mark.parametrize("shape", [{}, {"family": "qwen3_next", **HYBRID}], ids=["attention", "recurrent"])
def test_a_prompt_that_continues_a_kept_cache_computes_only_its_new_tokens_and_samples_the_same(shape):
    model, params = routed(tiny_model(**shape)), SamplingParams(4, ())
    computed, turns = computed_by(model), []
    for is_evicted in (False, True):
        rollout = Engine(model).begin(params, Capacity(1, 1, 1, 32, 64, completion_length=16))
        prompt = [4, 5, 6, *turn_after(rollout, [4, 5, 6], 1).turn, 7, 8]
        if is_evicted:
            turn_after(rollout, [9], 2)
        computed.clear()
        turns.append(turn_after(rollout, prompt, 3))
        assert computed == [9 if is_evicted else 3, 1, 1, 1]
    assert turns[0].turn == turns[1].turn
    assert_close(torch.tensor(turns[0].logps), stock_logps(model.stock, prompt, turns[0].turn))


@both_paths
def test_longer_prompts_and_other_settings_are_sampled_as_if_alone(fast):
    model = on_path(tiny_model(), fast)

    def grow(prompt_length, length):
        return Capacity(2, 2, 1, prompt_length, 64, length)

    cold, greedy = SamplingParams(3, (), temperature=0.3), SamplingParams(12, (), temperature=0)
    requests = [([4], 0, RAGGED), ([5] * 20, 1, RAGGED), ([6], 2, cold), ([7] * 9, 3, greedy), ([8], 4, cold)]
    rollout = Engine(model).begin(RAGGED, grow(1, 9), grow)
    together = [rollout.submit(*request) for request in requests]
    rollout.complete([])
    alone = [sample(model, [(prompt, key)], params)[0] for prompt, key, params in requests]
    assert ids_of(together) == ids_of(alone)
