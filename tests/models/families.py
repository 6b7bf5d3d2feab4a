"""Tiny configs of many families, and the checks that the table in docs/models.md stands on."""

import json
from contextlib import ExitStack

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.models.comparing import (
    EPISODES,
    TILE,
    assert_close,
    assert_sampled_as_stock,
    assert_scores_as_stock,
    engine_for,
    expected_logps,
    play_turns,
    starts,
)
from tests.tiny import END, FAST_FAMILIES, HYBRID, tiny_model, tiny_tokenizer
from tetherlm.models.io.adapters import Lora
from tetherlm.models.io.architecture import auto_class
from tetherlm.models.io.loaders import LoadOptions
from tetherlm.models.io.loading import load_for_training
from tetherlm.models.io.saving import save_model
from tetherlm.models.io.source import ModelSource
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.trainer.loading import prepare_model

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = _ROUTED | {"shared_expert_intermediate_size": 16}
_GROUPS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 = {
    "num_hidden_layers": 4,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 512,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": 46,
    "hidden_size_per_layer_input": 8,
}
# Each family's name in the docs, and its fields.
FAMILIES = {
    "llama": ("Llama 2 and 3, SmolLM2", {}),
    "smollm3": ("SmolLM3", {"no_rope_layers": [1, 0]}),
    "qwen2": ("Qwen 2 and 2.5", {}),
    "qwen3": ("Qwen3", {}),
    "qwen3_moe": ("Qwen3 MoE", _ROUTED),
    "qwen3_next": ("Qwen3-Next", HYBRID | _SHARED),
    "qwen3_5_text": ("Qwen3.5", HYBRID),
    "qwen3_5_moe_text": ("Qwen3.5 MoE", HYBRID | _SHARED),
    "mistral": ("Mistral", {}),
    "mixtral": ("Mixtral", EXPERTS),
    "gemma2": ("Gemma 2", {}),
    "gemma3_text": ("Gemma 3", {}),
    "gemma4_text": ("Gemma 4", _GEMMA_4),
    "phi": ("Phi-2", {}),
    "phi3": ("Phi-3 and Phi-4", {}),
    "olmo2": ("OLMo 2", {}),
    "olmo3": ("OLMo 3", _WINDOWED),
    "cohere": ("Command R", {"logit_scale": 0.5}),
    "glm4_moe": ("GLM-4.5", _GROUPS),
    "granite": (
        "Granite 3",
        {"logits_scaling": 4.0, "attention_multiplier": 0.5, "embedding_multiplier": 2.0},
    ),
    "granitemoehybrid": (
        "Granite 4",
        EXPERTS | _MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
    "lfm2": ("LFM2", {"layer_types": ["conv", "full_attention"]}),
    "gpt_oss": ("gpt-oss", EXPERTS | {"sliding_window": 4}),
    "deepseek_v3": ("DeepSeek V3", _GROUPS | _LATENT),
    "falcon_h1": ("Falcon-H1", _MAMBA | {"mamba_d_ssm": 64}),
    "mamba2": ("Mamba 2", {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8}),
    "gpt2": ("GPT-2", {}),
    "gpt_neox": ("Pythia", {}),
    "opt": ("OPT", {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.15}),
    "llama4_text": ("Llama 4", EXPERTS | {"intermediate_size_mlp": 48, "attention_chunk_size": 8}),
    "bloom": ("BLOOM", {}),
}
_TOWER = FAST_FAMILIES["phi"] | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
# With a vision tower: the name, the text model's family, and the wrapper's own fields.
WRAPPERS = {
    "qwen3_5": ("Qwen3.5 with vision", "qwen3_5_text", {"vision_config": _QWEN_TOWER}),
    "gemma3": ("Gemma 3 with vision", "gemma3_text", {"vision_config": _TOWER, "mm_tokens_per_image": 4}),
    "mistral3": ("Mistral 3 with vision", "mistral", {"vision_config": _TOWER | {"model_type": "pixtral"}}),
}
NAMES = {family: entry[0] for family, entry in (FAMILIES | WRAPPERS).items()}


def family_model(family):
    if family in FAMILIES:
        return tiny_model(family, **FAMILIES[family][1])
    _, text, fields = WRAPPERS[family]
    config = AutoConfig.for_model(
        family, text_config=family_model(text).config.to_dict(), **json.loads(json.dumps(fields))
    )
    config.initializer_range = 0.15
    return auto_class(config).from_config(config, attn_implementation="eager").eval()


def save_family(family, folder):
    module = family_model(family)
    module.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return module


def stored_keys(folder):
    return {key for file in folder.glob("*.safetensors") for key in load_file(file)}


def check_family(family, folder):
    """Scoring, sampling over turns, saving back, and the default LoRA. Returns the route."""
    stock = save_family(family, folder / "start")
    source, how = ModelSource(str(folder / "start")), LoadOptions(torch.float32)
    with ExitStack() as stack:
        loaded = load_for_training(source, how, Lora())
        model = prepare_model(stack, loaded.module, 64)
        assert_close(model.score(EPISODES, 1.0, TILE).logps, expected_logps(stock, EPISODES))
        assert_scores_as_stock(model)
        assert_sampled_as_stock(
            stock, play_turns(engine_for(model, SamplingParams(9, (END, *range(20, 30)))), starts(size=2))
        )
        save_model(folder / "whole", model.module, source.files_to_save(), torch.float32, loaded.masters)
    assert stored_keys(folder / "whole") == stored_keys(folder / "start")
    assert AutoConfig.from_pretrained(folder / "whole").architectures == [type(stock).__name__]
    torch.testing.assert_close(type(stock).from_pretrained(folder / "whole").state_dict(), stock.state_dict())

    with ExitStack() as stack:
        loaded = load_for_training(source, how, Lora(2, 4))
        adapted = prepare_model(stack, loaded.module, 64)
        assert adapted.route.fast == model.route.fast
        adapted.score(EPISODES, 1.0, TILE).logps.sum().backward()
        assert all(weight.grad is not None for weight in loaded.masters.values())
        torch.optim.Adam(loaded.masters.values(), 0.01).step()
        tuned = adapted.score(EPISODES, 1.0, TILE).logps
        assert (tuned - expected_logps(stock, EPISODES)).abs().max() > 1e-2
        save_model(folder / "adapter", adapted.module, source.files_to_save(adapter=True), torch.float32, {})
    base = type(stock).from_pretrained(folder / "start", attn_implementation="eager")
    assert_close(expected_logps(PeftModel.from_pretrained(base, folder / "adapter"), EPISODES), tuned)
    return model.route
