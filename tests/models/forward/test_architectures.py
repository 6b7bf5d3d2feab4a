"""A model either passes the load check and is right, or takes the plain path, says so, and is right."""

import pytest
import torch

from tests.models.comparing import assert_samples_as_stock, assert_scores_as_stock, routed, warnings_in
from tests.models.families import EXPERTS, family_model
from tests.tiny import tiny_model
from tetherlm.errors import InputError
from tetherlm.rollout.cache import Cache

PLAIN = {
    "bloom": ({}, "attention interface"),
    "llama4_text": (EXPERTS | {"intermediate_size_mlp": 48, "attention_chunk_size": 8}, "by their index"),
    # These two have windows that are longer than the load check's probe.
    "phimoe": (EXPERTS | {"sliding_window": 14}, "sliding window"),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 14}, ""),
}
LONG = [list(range(4, 24)), [7, 8]]


@pytest.mark.parametrize("family", PLAIN)
def test_models_on_the_plain_path(family, caplog):
    overrides, reason = PLAIN[family]
    model = routed(tiny_model(family, **overrides))
    assert_samples_as_stock(model, LONG, size=2, length=4)
    assert_scores_as_stock(model, checkpointing=True)
    [warning] = warnings_in(caplog)
    assert "plain, slower path" in warning
    assert reason in warning


# The load check reaches the first of these thresholds, but not the second.
@pytest.mark.parametrize(("chunk", "threshold"), [(8, 8), (8, 16), (None, 16)])
def test_llama_4_scales_queries_by_their_true_positions(chunk, threshold):
    fields = {"attention_chunk_size": chunk, "floor_scale": threshold, "no_rope_layers": [1, 0]}
    module = tiny_model("llama4_text", **PLAIN["llama4_text"][0] | fields)
    try:
        module(torch.tensor([[1]]), use_cache=False)
    except ValueError:  # transformers 5.17 cannot run it without chunks.
        with pytest.raises(InputError, match=r"own forward fails.*Upgrade transformers"):
            routed(module)
        return
    model = routed(module)
    assert_samples_as_stock(model, [*LONG, list(range(9, 16))], size=2, length=4)
    assert_scores_as_stock(model)


def test_attention_in_chunks_takes_the_plain_path():
    module = tiny_model("llama4_text", **PLAIN["llama4_text"][0], attn_temperature_tuning=False)
    assert "chunked_attention" in routed(module).route.plain_reason


def test_layers_that_share_keys_have_one_cached_copy():
    model = routed(family_model("gemma4_text"))
    layers = Cache(model, 1, 4, 1, 4).layers
    assert max(layer.key_width for layer in model.route.attention) == 512
    assert (len(layers), len({layer.keys.data_ptr() for layer in layers})) == (4, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cap_that_the_config_does_not_declare_is_found(dtype, caplog):
    module = tiny_model().to(dtype)

    def cap(_module, _inputs, output):
        output.logits = 30 * torch.tanh(output.logits / 30)

    module.register_forward_hook(cap)
    assert not routed(module).route.fast
    assert "large logits" in warnings_in(caplog)[0]


@pytest.mark.parametrize(("longest", "fast"), [(32, True), (33, False)])
def test_long_rope_is_fast_only_while_sequences_stay_short(longest, fast):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    module = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    model = routed(module, longest=longest)
    assert model.route.pads == fast
    assert model.route.fast == fast


def test_a_cache_that_disagrees_with_the_forward_is_not_used(caplog):
    module = tiny_model("bloom")

    def spoil(_module, _inputs, output):
        if output.past_key_values is not None:
            output.past_key_values.layers[0].values.mul_(-1)

    module.register_forward_hook(spoil)
    model = routed(module)
    assert_samples_as_stock(model)
    assert "without this model's own cache" in warnings_in(caplog)[1]


def test_a_model_that_generates_otherwise_than_it_scores_is_refused():
    module = tiny_model("bloom")
    prepare = module.prepare_inputs_for_generation
    module.prepare_inputs_for_generation = lambda ids, **rest: prepare((ids + 1) % 40, **rest)
    with pytest.raises(InputError, match="cannot be sampled from"):
        assert_samples_as_stock(routed(module))


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(InputError, match="see later ones"):
        routed(tiny_model("bert"))
