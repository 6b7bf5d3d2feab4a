"""What goes in comes out: vision towers, side files, unused tensors and float32 routers."""

import json

import pytest
import torch
import transformers
from peft import AutoPeftModel, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models.comparing import EPISODES, assert_close, expected_logps
from tests.models.families import WRAPPERS, family_model, save_family, stored_keys
from tests.tuning import saved_weights, tune
from tetherlm.errors import InputError, RunError
from tetherlm.models.io.adapters import Lora, add_lora
from tetherlm.models.io.loaders import LoadOptions
from tetherlm.models.io.loading import load_for_training
from tetherlm.models.io.source import ModelSource


@pytest.mark.parametrize("family", WRAPPERS)
def test_the_text_model_trains_and_all_else_comes_back(family, tmp_path):
    stock = save_family(family, start := tmp_path / "start")
    (start / "preprocessor_config.json").write_text('{"size": 8}')
    tuned = tune(start, tmp_path / "run", max_steps=1, weight_decay=0.1).model_dir
    assert stored_keys(tuned) == stored_keys(start)
    assert (tuned / "preprocessor_config.json").read_text() == '{"size": 8}'
    loaded = AutoModelForImageTextToText.from_pretrained(tuned)
    assert type(loaded) is type(stock)
    moved = {
        name for name, one in loaded.named_parameters() if not torch.equal(one, stock.get_parameter(name))
    }
    assert moved and all("language_model" in name or "lm_head" in name for name in moved)


def test_a_layer_that_transformers_does_not_load_is_carried_over(tmp_path):
    save_family("qwen3_5", start := tmp_path / "start")
    drafting = {"mtp.fc.weight": torch.randn(3, 3)}
    save_file(
        load_file(start / "model.safetensors") | drafting, start / "model.safetensors", {"format": "pt"}
    )
    keys, delete = stored_keys(start), (start / "model.safetensors").unlink
    tuned = tune(start, tmp_path / "run", max_steps=1, callback=lambda _: delete()).model_dir
    assert stored_keys(tuned) == keys
    shard = json.loads((tuned / "model.safetensors.index.json").read_text())["weight_map"]["mtp.fc.weight"]
    torch.testing.assert_close(load_file(tuned / shard), drafting)
    _, report = AutoModelForImageTextToText.from_pretrained(tuned, output_loading_info=True)
    assert not report["missing_keys"]


@pytest.mark.parametrize("loader", [AutoModelForImageTextToText, AutoModelForCausalLM])
def test_an_adapter_that_peft_made_on_either_class_gives_the_same_log_probs(loader, tmp_path):
    plain = save_family("qwen3_5", tmp_path / "base")
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = get_peft_model(loader.from_pretrained(tmp_path / "base"), config)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = expected_logps(adapted, EPISODES)
    assert (expected - expected_logps(plain, EPISODES)).abs().max() > 0.01
    assert_close(
        expected_logps(ModelSource(str(tmp_path / "adapter")).load(torch.float32), EPISODES), expected
    )


def test_our_adapter_is_on_the_text_model_and_peft_loads_it(tmp_path):
    stock = save_family("qwen3_5", tmp_path / "base")
    plain = expected_logps(stock, EPISODES)
    adapter = tune(tmp_path / "base", tmp_path / "run", lora_r=2, learning_rate=0.03).model_dir
    assert all("language_model" in key for key in saved_weights(tmp_path / "run"))
    ours = expected_logps(ModelSource(str(adapter)).load(torch.float32), EPISODES)
    assert (ours - plain).abs().max() > 0.01
    for loaded in (AutoPeftModel.from_pretrained(adapter), PeftModel.from_pretrained(stock, adapter)):
        assert_close(expected_logps(loaded, EPISODES), ours)


def test_named_targets_leave_the_tower_alone_and_reach_fused_experts():
    names = dict(add_lora(family_model("gemma3"), 2, 2, ["q_proj"], 0).named_parameters())
    assert all("language_model" in name for name in names if "lora_" in name)
    adapted = add_lora(family_model("qwen3_moe"), 2, 2, ["gate_proj", "up_proj", "down_proj"], 0)
    expected_logps(adapted, EPISODES).sum().backward()
    trained = {name: one for name, one in adapted.named_parameters() if "lora_B" in name}
    assert trained and all("experts" in name and one.grad.any() for name, one in trained.items())
    with pytest.raises(InputError, match="without also targeting up_proj"):
        add_lora(family_model("qwen3_moe"), 2, 2, ["gate_proj"], 0)


def test_weights_that_a_model_keeps_in_float32_stay_so(tmp_path):
    save_family("deepseek_v3", start := tmp_path / "start")
    stock = AutoModelForCausalLM.from_pretrained(start, dtype=torch.bfloat16)
    expected = {name: weight.dtype for name, weight in stock.named_parameters()}
    if transformers.__version__ == "5.17.0":
        pytest.skip("this version keeps none of the model's weights in float32")
    assert set(expected.values()) == {torch.float32, torch.bfloat16}
    loaded = load_for_training(ModelSource(str(start)), LoadOptions(torch.bfloat16), Lora())
    assert {name: weight.dtype for name, weight in loaded.module.named_parameters()} == expected
    tune(start, tmp_path / "run", max_steps=1, dtype="bfloat16", save_dtype="bfloat16")
    router = "model.layers.1.mlp.gate.weight"
    saved = saved_weights(tmp_path / "run")[router]
    assert saved.dtype == torch.float32 and not torch.equal(saved, stock.get_parameter(router))


def test_a_weight_that_overflows_float16_is_an_error_and_loses_nothing(tmp_path):
    module = save_family("llama", tmp_path / "start")
    module.model.embed_tokens.weight.data[3, 0] = 1e5
    module.save_pretrained(tmp_path / "start")
    with pytest.raises(RunError, match=r"embed_tokens\.weight is too large for float16"):
        tune(tmp_path / "start", tmp_path / "run", max_steps=1, save_dtype="float16")
    tune(tmp_path / "start", tmp_path / "run", max_steps=1, callback=pytest.fail)
    assert saved_weights(tmp_path / "run")["model.embed_tokens.weight"].isfinite().all()
