"""A model that the caller has loaded is changed by training, and by nothing else."""

import pytest
import torch

import tetherlm
from tests.models.comparing import routed
from tests.tiny import tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, digit_share, logged, saved_weights, tune


def test_using_a_model_leaves_it_as_it_was(tmp_path):
    model = tiny_model()
    options = {"tokenizer": tiny_tokenizer(), "dtype": "bfloat16", "max_completion_length": 3}
    tetherlm.generate(model, "a", **options)
    tetherlm.evaluate(model=model, prompts=PROMPTS, reward=digit_share, **options)
    tune(model, tmp_path, lora_r=2, dry_run=True, **options)
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), atol=0, rtol=0)
    assert all(weight.requires_grad for weight in model.parameters())


def test_training_in_bfloat16_leaves_the_precise_weights(tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()

    def sample_meanwhile(metrics):
        tetherlm.generate(model, "a", tokenizer=tokenizer, max_completion_length=2)

    with torch.no_grad():
        tune(model, tmp_path, tokenizer=tokenizer, dtype="bfloat16", callback=sample_meanwhile)
    torch.testing.assert_close(model.state_dict(), saved_weights(tmp_path), atol=0, rtol=0)


def test_bare_adapter_layers_are_refused(tmp_path):
    model = tiny_model()
    tune(model, tmp_path / "a", tokenizer=tiny_tokenizer(), lora_r=2, max_steps=1)
    with pytest.raises(tetherlm.TetherError, match="not a PeftModel"):
        tune(model, tmp_path / "b", tokenizer=tiny_tokenizer())


def test_large_keys_keep_the_fast_path_in_bfloat16(tmp_path):
    model = tiny_model("qwen2", head_dim=64, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    attention = model.model.layers[0].self_attn
    for layer in attention.q_proj, attention.k_proj:
        layer.bias.data.view(-1, 64)[:, 31] = 100
        layer.weight.data.view(-1, 64, 32)[:, [31, 63]] = 0
    tune(model, tmp_path, tokenizer=tiny_tokenizer(), dtype="bfloat16", max_steps=1)
    assert logged(tmp_path)[0]["sampler_gap"] < 0.02
    assert routed(model.bfloat16()).route.fast
