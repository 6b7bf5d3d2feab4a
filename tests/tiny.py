"""Tiny random models and a tokenizer for them, made without a download."""

import re
import string
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIALS = ["<pad>", "<end>", "<bos>", "<unk>"]
END, BOS = 1, 2
CHARACTERS = string.digits + string.ascii_lowercase + " \n+?.:"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"
)

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAST_FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | _MIXED | {"use_sliding_window": True},
    "mistral": _GROUPED | {"sliding_window": 4},
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": _GROUPED | _MIXED,
    "phi": _SHAPE,
    "phi3": _SHAPE | {"num_key_value_heads": 2},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def tiny_tokenizer(*, chat=False, bos=False, characters=CHARACTERS):
    vocabulary = {token: index for index, token in enumerate([*SPECIALS, *characters])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    if bos:
        core.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", bos_token="<bos>", unk_token="<unk>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def trl_template(name):
    """A real model's chat template, from those that TRL ships."""
    return Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def byte_tokenizer(template, specials=(), end="<|im_end|>", merges=()):
    """One token a byte, under a real chat template, with fewer than 300 ids."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, list(merges)))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = template if "{" in template else trl_template(template)
    core.add_special_tokens(sorted({end, "<|pad|>", *specials, *re.findall(r"<\|\w+\|>", text)}))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=end, pad_token="<|pad|>", bos_token="<|pad|>"
    )
    tokenizer.chat_template = text
    return tokenizer


def tiny_model(family="llama", *, seed=0, **overrides):
    """Weights are large enough that a wrong mask or position shows in the log-probs."""
    fields = {
        "vocab_size": len(SPECIALS) + len(CHARACTERS),
        "max_position_embeddings": 128,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "eos_token_id": END,
        "bos_token_id": BOS,
    }
    config = AutoConfig.for_model(family, **fields | FAST_FAMILIES.get(family, _GROUPED) | overrides)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_tiny(folder, family="llama", *, chat=False, **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    tiny_tokenizer(chat=chat).save_pretrained(folder)
    return str(folder)


def stock_logps(model, prompt, completion, temperature=1.0):
    """The completion's log-probs by the stock forward, on this sequence alone."""
    ids = torch.tensor([[*prompt, *completion]], device=model.device)
    logits = model(ids).logits[0, len(prompt) - 1 : -1].float() / temperature
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
