"""Decoding by graphs that are really recorded and replayed, on the stand-in."""

import gc
from dataclasses import replace

import pytest
import torch

from tests.gpu.simulated import WHOLE_PATH, simulated_gpu
from tests.models.comparing import (
    EPISODES,
    TILE,
    assert_samples_as_stock,
    engine_for,
    ids_of,
    play_turns,
    routed,
    starts,
    warnings_in,
)
from tests.scenarios import assert_equal_to_rounding, record
from tests.tiny import END, HYBRID, save_tiny, tiny_model
from tests.tuning import PROMPTS, tune
from tetherlm.models.forward.llama_layers import llama_layers
from tetherlm.ops import kernels
from tetherlm.rollout.engine import Engine, EngineRollout
from tetherlm.rollout.graphs import CapturedSteps
from tetherlm.rollout.sampling import SamplingParams

RAGGED = SamplingParams(30, (END, 6, 7, 8))
ONE_LAYER = {"num_hidden_layers": 1}


def on_the_gpu(module):
    return routed(module.cuda(), kernels=kernels.GPU, compiling=True, graphs=True)


@pytest.mark.parametrize(("family", "shape"), [("llama", ONE_LAYER), ("qwen3_5_text", HYBRID)])
def test_graphs_are_captured_once_a_size_and_change_no_turn(caplog, family, shape):
    # The later rollout finds the earlier one's tokens and keys in the buffers.
    rollouts = [(starts(size=16), EngineRollout.complete), (starts([[4], [5, 6]], 1), play_turns)]
    eager = routed(tiny_model(family, **shape))
    expected = [ids_of(play(engine_for(eager, RAGGED), wanted)) for wanted, play in rollouts]
    with simulated_gpu() as gpu:
        engines = Engine(on_the_gpu(tiny_model(family, **shape)))
        at_load = gpu.graphs.captures
        sampled = [ids_of(play(engine_for(engines, RAGGED, slots=48), wanted)) for wanted, play in rollouts]
    assert sampled == expected
    assert gpu.graphs.captures - at_load == len([48, 32, 16])
    assert gpu.graphs.replays > 20
    assert gc.isenabled() and not warnings_in(caplog)


def test_graphs_see_weights_that_are_updated_in_place_and_only_those(gpu):
    model = on_the_gpu(tiny_model(**ONE_LAYER))
    assert "decode_layers" in model.route.kernels and llama_layers(model)
    engines = Engine(model)
    before = ids_of(assert_samples_as_stock(model, size=1, engines=engines))
    model.score(EPISODES, 1.0, TILE).logps.sum().backward()
    optimizer, captures = torch.optim.SGD(model.module.parameters(), 0.01), gpu.graphs.captures
    optimizer.step()
    assert ids_of(assert_samples_as_stock(model, size=1, engines=engines)) != before
    assert gpu.graphs.captures == captures

    # A planted fault.
    for weight in model.module.parameters():
        weight.data = weight.data.clone()
    optimizer.step()
    with pytest.raises(AssertionError, match="not close"):
        assert_samples_as_stock(model, size=1, engines=engines)


def test_freeing_another_graph_leaves_ours_working(gpu):
    engines = Engine(model := on_the_gpu(tiny_model(**ONE_LAYER)))
    assert_samples_as_stock(model, size=1, engines=engines)
    assert_samples_as_stock(model, size=1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass
    assert sum(gpu.graphs.freed_by_stream.values()) >= 3
    assert_samples_as_stock(model, size=1, engines=engines)


def test_a_model_that_waits_for_the_gpu_samples_without_graphs(gpu, caplog):
    module = tiny_model(**ONE_LAYER)
    module.model.embed_tokens.register_forward_hook(lambda _, __, rows: rows.sum().item() and None)
    model = on_the_gpu(module)
    assert_samples_as_stock(model, size=1)
    [warning] = warnings_in(caplog)
    assert "without CUDA graphs" in warning
    assert (str(model.route), gpu.graphs.sync_debug_mode) == ("fast, kernels, compiled layers", 0)


def test_a_graph_that_replays_wrongly_at_load_is_not_used(gpu, caplog, monkeypatch):
    monkeypatch.setattr("tests.gpu.replay.Graph.replay", lambda _: None)
    assert not on_the_gpu(tiny_model(**ONE_LAYER)).route.graphs
    [warning] = warnings_in(caplog)
    assert "without CUDA graphs" in warning


def test_a_run_replays_through_steps_evaluation_and_a_smaller_plan(tmp_path, monkeypatch):
    start = save_tiny(tmp_path / "start", eos_token_id=[END, 6, 7, 8], **ONE_LAYER)
    options = {"max_steps": 4, "learning_rate": 1e-2, "num_generations": 8, "max_completion_length": 12}
    options |= {"eval_prompts": PROMPTS[:2], "eval_steps": 2, "dtype": "float32"}
    tune(start, tmp_path / "cpu", **options)
    take_step, replays = CapturedSteps.__call__, []

    def running_out_in_the_fourth_step(steps, batch):
        if len(replays) == 3 and batch > 12:
            raise torch.OutOfMemoryError
        take_step(steps, batch)

    monkeypatch.setattr(CapturedSteps, "__call__", running_out_in_the_fourth_step)
    with simulated_gpu() as gpu:
        count = lambda _: replays.append(gpu.graphs.replays)  # noqa: E731
        tune(start, tmp_path / "cuda", device="cuda", callback=count, **options)
    assert_equal_to_rounding(tmp_path / "cuda", tmp_path / "cpu")
    stored = record(tmp_path / "cuda")
    assert stored["path"] == WHOLE_PATH and any("Memory ran out" in one for one in stored["warnings"])
    assert replays == sorted(set(replays))


def test_the_triton_kernels_themselves_are_recorded_and_replayed():
    shape = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16} | ONE_LAYER
    route = replace(routed(tiny_model(**shape)).route, graphs=True).with_kernels(kernels.GPU)
    with simulated_gpu(interpreted=True) as gpu:
        model = routed(tiny_model(**shape).cuda(), route)
        engines, optimizer = Engine(model), torch.optim.SGD(model.module.parameters(), 0.01)
        for _ in range(2):
            sampled = assert_samples_as_stock(model, [[5, 9]], size=1, length=3, engines=engines)
            model.score([one.episode for one in sampled], 1.0, TILE).logps.sum().backward()
            optimizer.step()
    assert gpu.graphs.replays == 3
