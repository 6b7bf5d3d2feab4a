"""The fused decode step in whole models, with the C kernels, against the stock forward."""

import shutil
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.models.comparing import (
    assert_sampled_as_stock,
    engine_for,
    play_turns,
    routed,
    starts,
    warnings_in,
)
from tests.tiny import END, tiny_model
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.llama_layers import llama_layers
from tetherlm.ops.decode_layers import RmsNorm
from tetherlm.ops.native.backend import CPU
from tetherlm.rollout.sampling import SamplingParams

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")

FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "ministral": {"sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def uneven(module):
    """Norms start at 1, and biases and adapters at 0, where one that is left out would not show."""
    for name, weight in module.named_parameters():
        if weight.ndim == 1 or "lora_B" in name:
            weight.data += torch.randn_like(weight) * 0.2
    return module


def adapted(family="qwen2", **options):
    config = LoraConfig(**{"r": 3, "target_modules": "all-linear"} | options)
    return uneven(get_peft_model(tiny_model(family), config).eval())


def fused_steps(module, caplog):
    """How many steps the kernel takes in a rollout of several turns, which must equal the stock forward."""
    route, steps = routed(module, kernels=CPU).route, []
    assert not warnings_in(caplog)
    counting = replace(route.backend, decode_layers=lambda *all: steps.append(1) or CPU.decode_layers(*all))
    model = LanguageModel(module, replace(route, backend=counting))
    sampling = SamplingParams(9, (END, *range(20, 26)))
    assert_sampled_as_stock(module, play_turns(engine_for(model, sampling), starts(size=2)))
    return len(steps)


@pytest.mark.parametrize("family", FUSED)
def test_llama_like_families_are_fused(family, caplog):
    assert fused_steps(uneven(tiny_model(family, **FUSED[family])), caplog) > 3


@pytest.mark.parametrize(
    "options",
    [{}, {"target_modules": ["v_proj", "up_proj"], "rank_pattern": {"up_proj": 9}, "use_rslora": True}],
)
def test_lora_is_fused(options, caplog):
    assert fused_steps(adapted(**options), caplog) > 3


def steered():
    module = tiny_model()
    module.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + 1)
    return module


def steered_at_the_end():
    module = tiny_model()
    module.model.register_forward_hook(lambda _, __, output: type(output)(output[0] + 1))
    return module


def with_another_forward():
    module = tiny_model()
    module.model.layers[1].mlp.forward = torch.zeros_like
    return module


def pruned(layer, **sizes):
    """Cuts the weights alone, and leaves `in_features` and `out_features` as they were."""
    module = tiny_model()
    for name, weight in module.model.layers[layer].named_parameters():
        for part, (outputs, inputs) in sizes.items():
            if part in name:
                weight.data = weight.data[:outputs, :inputs].contiguous()
    return module


UNFUSED = {
    "a hook": steered,
    "a hook on the decoder": steered_at_the_end,
    "a replaced forward": with_another_forward,
    "fewer heads in one layer": lambda: pruned(
        0, q_proj=(16, 32), k_proj=(8, 32), v_proj=(8, 32), o_proj=(32, 16)
    ),
    "gelu": lambda: tiny_model(hidden_act="gelu"),
    "dora": lambda: adapted(use_dora=True),
    "an adapter on a parameter": lambda: adapted(target_modules=[], target_parameters=["up_proj.weight"]),
    "a large rank": lambda: adapted(r=65),
}


@pytest.mark.parametrize("make", UNFUSED.values(), ids=UNFUSED)
def test_layers_that_do_not_fit_use_their_own_forward(make, caplog):
    assert fused_steps(make(), caplog) == 0


def test_the_kernels_get_the_sizes_of_the_weights_themselves(caplog):
    assert fused_steps(pruned(1, gate_proj=(9, 32), up_proj=(9, 32), down_proj=(32, 9)), caplog) > 3


def test_the_kernels_get_the_models_own_weights_and_no_copy():
    model = routed(adapted("qwen3"), kernels=CPU)
    given = {id(part) for layer in llama_layers(model) for group in layer[:-2] for part in group}
    assert {id(weight) for weight in model.stock.model.layers.parameters()} <= given


FAULTS = {
    "none": lambda layer: layer,
    "no rotation": lambda layer: layer._replace(rotates=False),
    "no key norm": lambda layer: layer._replace(key_norm=RmsNorm()),
    "no adapter on down": lambda layer: layer._replace(down=layer.down._replace(scaling=0.0)),
    "gate and up swapped": lambda layer: layer._replace(gate=layer.up, up=layer.gate),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_load_check_gives_up_a_faulty_step_even_in_bfloat16(fault, caplog):
    def faulty(hidden, cosines, sines, layers, *rest):
        return CPU.decode_layers(hidden, cosines, sines, list(map(FAULTS[fault], layers)), *rest)

    module = adapted("qwen3").bfloat16()
    # A new adapter changes nothing yet, and a kernel that mistreats it must be caught all the same.
    new = [weight.data.zero_() for name, weight in module.named_parameters() if "lora_B" in name]
    route = routed(module, kernels=replace(CPU, decode_layers=faulty)).route
    assert not any(weight.any() for weight in new)
    assert "decode_attention" in route.kernels
    assert ("decode_layers" in route.kernels) == (fault == "none")
    assert ["decode_layers" in warning for warning in warnings_in(caplog)] == [True] * (fault != "none")
