"""The load check of kernels and compiled layers: on the GPU if there is one, otherwise in the interpreter."""

import dataclasses
import math
from contextlib import nullcontext

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.models.comparing import (
    EPISODES,
    PROMPTS,
    TILE,
    assert_samples_as_stock,
    assert_scores_as_stock,
    ids_of,
    routed,
    warnings_in,
)
from tests.ops.kernels.conftest import arithmetic_as_on_a_gpu, kernels  # noqa: F401  (fixtures)
from tests.ops.kernels.twins import DEVICE, flex_on_any_device
from tests.tiny import tiny_model
from tetherlm.models.forward import layers
from tetherlm.models.io.adapters import add_lora
from tetherlm.ops.backend import PYTORCH
from tetherlm.ops.decode_attention import LayerCache, decode_attention

OPERATIONS = [name for name, twin in vars(PYTORCH).items() if twin]


def test_kernels_end_to_end(kernels, caplog):  # noqa: F811
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    shape |= {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    prompts = [[5, 9, 7, 30, 11], [14]]
    with flex_on_any_device():
        model = routed(tiny_model("gemma2", **shape).to(DEVICE), kernels=kernels)
        assert_scores_as_stock(model, EPISODES[:3])
        sampled = assert_samples_as_stock(model, prompts, size=2, length=3)
    assert model.route.kernels == [*OPERATIONS, "decode_layers"]
    assert not warnings_in(caplog)
    plain = assert_samples_as_stock(routed(tiny_model("gemma2", **shape)), prompts, size=2, length=3)
    assert ids_of(sampled) == ids_of(plain)


@pytest.mark.parametrize("fault", ["is wrong", "raises"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_only_a_faulty_kernel_is_given_up_with_one_warning(name, fault, caplog):
    def faulty(*arguments):
        if fault == "raises":
            raise RuntimeError("out of resource: shared memory\nand a long listing")
        result = getattr(PYTORCH, name)(*arguments)
        return (result[0], result[1] * 1.1) if name == "sample" else result * 1.1

    sound = {other: lambda *arguments, to=other: getattr(PYTORCH, to)(*arguments) for other in OPERATIONS}
    model = routed(tiny_model(), kernels=dataclasses.replace(PYTORCH, **sound | {name: faulty}))
    assert model.route.kernels == [other for other in OPERATIONS if other != name]
    [warning] = warnings_in(caplog)
    assert f"without the kernel for {name}" in warning
    assert ("shared memory" if fault == "raises" else "differs") in warning
    assert "\n" not in warning


def sound(*arguments):
    return decode_attention(*arguments)


def never_stores_its_values(query, key, value, cache, rows, options):
    return decode_attention(query, key, value, cache._replace(values=cache.values.clone()), rows, options)


def drops_the_last_prompt_token(query, key, value, cache, rows, options):
    shorter = rows._replace(prompt_lengths=rows.prompt_lengths - 1)
    return decode_attention(query, key, value, cache, shorter, options)


def drops_it_only_from_long_prompts(query, key, value, cache, rows, options):
    shorter = rows._replace(prompt_lengths=rows.prompt_lengths - (rows.prompt_lengths > 256).long())
    return decode_attention(query, key, value, cache, shorter, options)


def scales_by_ln_2(query, key, value, cache, rows, options):
    return decode_attention(
        query, key, value, cache, rows, options._replace(scale=options.scale * math.log(2))
    )


def sees_only_16_keys(query, key, value, cache, rows, options):
    return decode_attention(query, key, value, LayerCache(*cache), rows, options._replace(window=16))


@pytest.mark.parametrize(
    "kernel",
    [
        sound,
        never_stores_its_values,
        drops_the_last_prompt_token,
        drops_it_only_from_long_prompts,
        scales_by_ln_2,
        sees_only_16_keys,
    ],
)
def test_a_broken_decode_kernel_is_caught_in_bfloat16(kernel, caplog):
    backend = dataclasses.replace(PYTORCH, decode_attention=kernel)
    route = routed(tiny_model(head_dim=64).bfloat16(), kernels=backend).route
    assert bool(route.kernels) == (kernel is sound)
    assert len(warnings_in(caplog)) == (kernel is not sound)


@pytest.fixture
def traced(monkeypatch):
    """The graphs that the compiler is given. They run as they are."""
    graphs = []

    def compiled(forward, dynamic, compile=torch.compile, **_):
        return compile(forward, dynamic=dynamic, backend=lambda graph, _: graphs.append(graph) or graph)

    monkeypatch.setattr(torch, "compile", compiled)
    # Only a GPU compiles, and there the model has none of the forwards for a CPU.
    for kind in (layers.Linear, layers.Embedding, layers.Norm, layers.GatedMlp):
        monkeypatch.setattr(kind, "serves", lambda _: False)
    monkeypatch.setattr(layers, "fused_rotary", nullcontext)
    rotary = modeling_llama.apply_rotary_pos_emb  # An earlier test's model may still have it fused.
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", getattr(rotary, "__wrapped__", rotary))
    yield graphs
    layers.compiled.cache_clear()
    torch.compiler.reset()


def test_after_the_load_check_nothing_is_compiled_again(traced):
    model = routed(add_lora(tiny_model(), 2, 4, ["q_proj", "up_proj"], seed=0), compiling=True)
    assert model.route.compiled
    # A layer is four graphs around its attention, with gradients and without.
    assert 0 < len(traced) <= 8
    traced.clear()
    assert_samples_as_stock(model, PROMPTS[:1], size=1)
    assert_samples_as_stock(model, PROMPTS[2:], size=5)
    assert_scores_as_stock(model)
    assert_scores_as_stock(model, EPISODES[:2], checkpointing=True)
    with torch.no_grad():
        model.frozen_copy().score(EPISODES, 1.0, TILE)
    assert not traced


def test_a_compiler_that_fails_at_load_is_given_up_with_one_warning(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(layers, "compiled", lambda forward: torch.compile(forward, backend=broken))
    model = routed(tiny_model(), compiling=True)
    assert not model.route.compiled
    [warning] = warnings_in(caplog)
    assert "without compiled layers" in warning and "no compiler" in warning
