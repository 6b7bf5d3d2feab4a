import pytest
import torch

from tests.models.comparing import (
    EPISODES,
    TILE,
    assert_close,
    assert_samples_as_stock,
    assert_scores_as_stock,
    episodes_of,
    expected_logps,
    routed,
    warnings_in,
)
from tests.tiny import END, FAST_FAMILIES, save_tiny, tiny_model
from tetherlm.errors import InputError
from tetherlm.models.forward.layers import our_forwards
from tetherlm.models.io.adapters import add_lora
from tetherlm.models.io.source import ModelSource

every_family = pytest.mark.parametrize("family", FAST_FAMILIES)
# Wide enough for the oneDNN product.
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 64,
    "vocab_size": 300,
    "initializer_range": 0.05,
}
WIDE_FAMILIES = {"llama": WIDE, "gpt2": {"n_embd": 256, "vocab_size": 300, "initializer_range": 0.05}}


def trained_adapter(module, targets=None):
    module = add_lora(module, 4, 8, targets, seed=0)
    for name, weight in module.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return module


def assert_reference_is_identical(model):
    reference = model.frozen_copy()
    with torch.no_grad():
        expected = reference.score(EPISODES, 0.8, TILE)[0]
    actual = model.score(EPISODES, 0.8, TILE)[0]
    assert actual.requires_grad
    assert torch.equal(actual, expected)
    return reference


@every_family
def test_fast_path_equals_the_stock_forward(family, caplog):
    model = routed(tiny_model(family))
    assert str(model.route) == "fast"
    assert not warnings_in(caplog)
    assert_scores_as_stock(model)
    assert_samples_as_stock(model)
    assert_reference_is_identical(model)


@every_family
def test_checkpointing_changes_nothing_and_saves_fewer_activations(family):
    model, saved = routed(tiny_model(family)), {False: [], True: []}
    for checkpointing, sizes in saved.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda one, to=sizes: to.append(one.numel()), id):
            model.score(EPISODES, 1.0, TILE, checkpointing)
    assert sum(saved[True]) < sum(saved[False]) / 3
    assert_scores_as_stock(model, checkpointing=True)
    assert_reference_is_identical(model)


@every_family
def test_an_adapter_equals_stock_peft_and_its_reference_shares_the_base(family):
    model = routed(trained_adapter(tiny_model(family)))
    assert model.route.fast
    assert_samples_as_stock(model, size=1, length=3)
    assert_scores_as_stock(model, checkpointing=True)
    reference = assert_reference_is_identical(model)
    for (name, own), other in zip(
        model.module.named_parameters(), reference.module.parameters(), strict=True
    ):
        assert (own.data_ptr() == other.data_ptr()) == ("lora_" not in name)
        assert own.requires_grad == ("lora_" in name)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", WIDE_FAMILIES)
def test_wide_layers_equal_stock_and_their_reference(family, lora):
    module = tiny_model(family, **WIDE_FAMILIES[family])
    model = routed(trained_adapter(module) if lora else module)
    assert model.route.fast
    assert_scores_as_stock(model)
    assert_reference_is_identical(model)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_the_reference_is_identical_in_bfloat16(family, lora):
    module = tiny_model(family).bfloat16()
    model = routed(trained_adapter(module) if lora else module)
    assert model.route.fast == (family != "bloom")
    assert_reference_is_identical(model)


@pytest.mark.parametrize(
    ("family", "dropouts"),
    [
        ("gpt2", ["attn_pdrop", "resid_pdrop", "embd_pdrop"]),
        ("llama", ["attention_dropout"]),
        ("bloom", ["attention_dropout", "hidden_dropout"]),
    ],
)
def test_dropout_in_the_config_leaves_kl_at_zero(family, dropouts, tmp_path):
    folder = save_tiny(tmp_path, family, **dict.fromkeys(dropouts, 0.5))
    module = ModelSource(folder).load(torch.float32)
    given_loaded = ModelSource(module.train()).load(torch.float32)
    assert_reference_is_identical(routed(add_lora(given_loaded, 2, 2, None, seed=0)))
    assert_reference_is_identical(routed(ModelSource(folder).load(torch.float32)))


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_is_the_model_as_changed_in_memory_and_then_stays(lora, tmp_path):
    module = ModelSource(save_tiny(tmp_path)).load(torch.float32)
    module.lm_head.weight.data *= 2
    model = routed(ModelSource(trained_adapter(module) if lora else module).load(torch.float32))
    reference = assert_reference_is_identical(model)
    before = reference.score(EPISODES, 1.0, TILE)[0]
    model.score(EPISODES, 1.0, TILE)[0].sum().backward()
    torch.optim.SGD(model.module.parameters(), 0.01).step()
    assert torch.equal(reference.score(EPISODES, 1.0, TILE)[0], before)
    assert model.score(EPISODES, 1.0, TILE)[0].sum() < before.sum() - 0.1


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_pad_id_that_is_the_end_id_is_attended_and_trained(family):
    model, groups = routed(tiny_model(family, pad_token_id=END)), episodes_of(([3, END, 4], [[5, END]]))
    assert len(model.score(groups, 1.0, TILE)[0]) == 2
    assert_scores_as_stock(model, groups)


def test_gpt2_with_prompts_of_2_and_6_tokens():
    groups = episodes_of(([4, 5], [[6, 7], [8]]), ([9, 10, 11, 12, 13, 14], [[15, 16], [17]]))
    assert_scores_as_stock(routed(tiny_model("gpt2")), groups)


def test_a_window_of_4_over_a_prompt_of_6():
    groups = episodes_of(([4, 5, 6, 7, 8, 9], [[10, 11, 12], [13, 14, 15, 16, 17]]))
    model = routed(tiny_model("mistral"))
    assert_scores_as_stock(model, groups)
    unwindowed = expected_logps(tiny_model("mistral", sliding_window=None), groups)
    assert (model.score(groups, 1.0, TILE)[0] - unwindowed).abs().max() > 0.1


def test_a_soft_cap_of_30_on_logits_of_124_and_0():
    module = tiny_model("gemma2", vocab_size=2, bos_token_id=0, final_logit_softcapping=30.0)
    module.lm_head = torch.nn.Linear(32, 2)
    model = routed(module)
    assert model.route.fast
    module.lm_head.weight.data.zero_()
    module.lm_head.bias.data = torch.tensor([124.0, 0.0])
    assert model.score(episodes_of(([0], [[1]])), 1.0, TILE)[0].item() == pytest.approx(-29.98, abs=0.005)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_entropies_and_logits_are_the_stock_distributions(family):
    model, twin = routed(tiny_model(family)), tiny_model(family)
    logits = torch.cat(
        [
            twin(torch.tensor([one.prompt_ids + one.completion_ids])).logits[0, len(one.prompt_ids) - 1 :][
                one.sampled_indices
            ]
            for one in EPISODES
        ]
    )
    rows, _, which = model.head_inputs(EPISODES)
    assert_close(model.logits(rows, 0.5)[which], logits / 0.5)
    assert_close(
        model.score(EPISODES, 0.5, TILE)[1], torch.distributions.Categorical(logits=logits / 0.5).entropy()
    )


def test_each_prefix_and_each_prediction_is_computed_once():
    model, computed = routed(tiny_model()), []
    model.stock.model.embed_tokens.register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    episodes = episodes_of(([4, 5, 6], [[7, 8], [7, 8], [7, 9], [10]]), ([4, 5], [[6, 11]]))
    rows, targets, which = model.head_inputs(episodes)
    assert computed == [4]
    assert (len(rows), targets[which].tolist()) == (6, [7, 8, 7, 8, 7, 9, 10, 6, 11])


def test_a_model_is_stock_between_passes_and_afterwards():
    module, twin = tiny_model(**WIDE), tiny_model(**WIDE)
    own = module.lm_head.forward = module.lm_head.forward  # As transformers leaves it when it picks kernels.
    with our_forwards(module):
        model = routed(module)
        model.frozen_copy()
        model.score(EPISODES, 1.0, TILE)
        assert torch.equal(expected_logps(module, EPISODES), expected_logps(twin, EPISODES))
    assert module.config._attn_implementation == "eager"
    assert [vars(part)["forward"] for part in module.modules() if "forward" in vars(part)] == [own]


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_tied_embeddings_is_refused_and_on_untied_ones_is_right(target):
    with pytest.raises(InputError, match="share their weights"):
        add_lora(tiny_model(tie_word_embeddings=True), 4, 8, [target], seed=0)
    model = routed(trained_adapter(tiny_model(tie_word_embeddings=False), [target]))
    assert_scores_as_stock(model)
    assert_samples_as_stock(model)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_given_adapter_on_a_tied_head_is_refused():
    from peft import LoraConfig, get_peft_model

    module = get_peft_model(tiny_model(tie_word_embeddings=True), LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(InputError, match="share their weights"):
        routed(module)


def test_an_unknown_lora_target_lists_the_layers():
    with pytest.raises(InputError, match=r"'query'.*down_proj, gate_proj"):
        add_lora(tiny_model(), 4, 8, ["q_proj", "query"], seed=0)


def test_a_new_adapter_depends_only_on_its_seed():
    def drawn(seed, model_seed):
        module = tiny_model(seed=model_seed)
        state = torch.get_rng_state()
        module = add_lora(module, 4, 8, None, seed)
        assert torch.equal(torch.get_rng_state(), state)
        return torch.cat([weight.flatten() for weight in module.parameters() if weight.requires_grad])

    assert torch.equal(drawn(1, 0), drawn(1, 5))
    assert not torch.equal(drawn(1, 0), drawn(2, 0))
