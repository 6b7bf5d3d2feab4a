"""The logic around CUDA graphs, on the CPU with a stand-in for capture and replay."""

import dataclasses
import gc
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models.comparing import (
    assert_samples_as_stock,
    engine_for,
    ids_of,
    play_turns,
    routed,
    starts,
    warnings_in,
)
from tests.scenarios import assert_equal_to_rounding, record
from tests.tiny import END, FAST_FAMILIES, HYBRID, tiny_model
from tests.tuning import tune
from tetherlm.models.forward import layers
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.backend import PYTORCH
from tetherlm.rollout.check import settle_route
from tetherlm.rollout.decoder import Decoder
from tetherlm.rollout.engine import EngineRollout, Engines
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity
from tetherlm.trainer import loading as opening

KERNELS = dataclasses.replace(
    PYTORCH, decode_attention=lambda *arguments: PYTORCH.decode_attention(*arguments)
)
RAGGED = SamplingParams(30, (END, 6, 7, 8))


@pytest.fixture
def cuda(monkeypatch):
    """Capturing a step records it without running it, and raises at the batch size `fails_at`."""
    state = SimpleNamespace(capturing=None, captured=[], replays=0, fails_at=None, stale=False, mode=0)
    real_step = Decoder._step

    class Graph:
        def replay(self):
            state.replays += 1
            if not state.stale:
                real_step(*self.arguments)

    @contextmanager
    def capture(graph, **_):
        state.capturing = graph
        try:
            yield
        finally:
            state.capturing = None

    def step(decoder, batch):
        if state.capturing is None:
            return real_step(decoder, batch)
        state.captured.append(batch)
        assert not gc.isenabled()
        state.capturing.arguments = decoder, batch
        if batch == state.fails_at:
            raise RuntimeError("operation not permitted when stream is capturing")
        return None

    monkeypatch.setattr(Decoder, "_step", step)
    for name, stand_in in {
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": object,
        "current_stream": object,
        "Stream": object,
        "stream": nullcontext,
        "get_sync_debug_mode": lambda: state.mode,
        "set_sync_debug_mode": lambda mode: setattr(state, "mode", mode),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return state


def as_on_a_gpu(module):
    return routed(module, kernels=KERNELS, graphs=True)


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("qwen3_5_text", HYBRID)])
def test_graphs_are_captured_once_a_size_and_change_no_turn(cuda, caplog, family, shape):
    engines, eager = Engines(as_on_a_gpu(tiny_model(family, **shape))), routed(tiny_model(family, **shape))
    cuda.captured.clear()
    # The later rollouts find the earlier ones' tokens and keys in the buffers.
    for wanted, play in ((starts(size=16), EngineRollout.complete), (starts([[4], [5, 6]], 3), play_turns)):
        assert ids_of(play(engine_for(engines, RAGGED, slots=48), wanted)) == ids_of(
            play(engine_for(eager, RAGGED), wanted)
        )
    assert cuda.captured == [48, 32, 16]
    assert cuda.replays > 20
    assert gc.isenabled() and not warnings_in(caplog)


@pytest.mark.parametrize("fault", [{"stale": True}, {"fails_at": 4}], ids=["replays wrongly", "fails"])
def test_a_graph_that_is_faulty_at_load_is_not_used(cuda, fault, caplog):
    vars(cuda).update(fault)
    model = as_on_a_gpu(tiny_model())
    assert_samples_as_stock(model)
    [warning] = warnings_in(caplog)
    assert "without CUDA graphs" in warning
    assert (str(model.route), cuda.mode) == ("fast, kernels", 0)


def tune_with(monkeypatch, model, folder, **optimizations):
    monkeypatch.setattr(
        opening, "settle_route", lambda module, longest, _: settle_route(module, longest, **optimizations)
    )
    tune(model, folder, max_steps=2)
    return record(folder)


def test_a_capture_that_fails_later_is_given_up_and_memory_planned_again(
    cuda, tiny_folder, tmp_path, monkeypatch
):
    with_graphs = tune_with(monkeypatch, tiny_folder, tmp_path / "graphs", kernels=KERNELS, graphs=True)
    cuda.fails_at = 12
    without = tune_with(monkeypatch, tiny_folder, tmp_path / "failed", kernels=KERNELS, graphs=True)
    assert_equal_to_rounding(tmp_path / "failed", tmp_path / "graphs")
    assert (with_graphs["path"], without["path"]) == ("fast, kernels, CUDA graphs", "fast, kernels")
    assert without["plan"]["parts"]["rollout"] < with_graphs["plan"]["parts"]["rollout"]
    assert (
        sum(
            "without CUDA graphs" in warning and "not permitted" in warning for warning in without["warnings"]
        )
        == 1
    )


@pytest.mark.parametrize("phase", ["rollout", "update", "backward"])
def test_a_compiled_layer_that_fails_after_its_attention_falls_back_cleanly(
    tiny_folder, tmp_path, monkeypatch, phase
):
    calls = []

    def failing_late(forward):
        def run(layer, hidden, *arguments, **keywords):
            output = forward(layer, hidden, *arguments, **keywords)
            calls.append(hidden.shape[1] > 30 and torch.is_grad_enabled())
            # The third such call is the first that checkpointing repeats.
            if {"rollout": hidden.shape[1] == 12, "update": calls[-1], "backward": sum(calls) == 3}[phase]:
                raise torch._dynamo.exc.TorchDynamoException("a new shape")
            return output

        return run

    tune(tiny_folder, tmp_path / "eager", max_steps=2)
    score = LanguageModel.score
    monkeypatch.setattr(LanguageModel, "score", lambda *arguments: score(*arguments[:4], checkpointing=True))
    monkeypatch.setattr(layers, "compiled", failing_late)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        stored = tune_with(monkeypatch, tiny_folder, tmp_path / "failed", compiling=True)
    assert_equal_to_rounding(tmp_path / "failed", tmp_path / "eager")
    assert stored["path"] == "fast"
    assert sum("without compiled layers" in warning for warning in stored["warnings"]) == 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.names.add(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_a_step_neither_reads_a_value_nor_uploads_one(family):
    """Either would fail a real capture. The plain decode attention does read one, so it is left out."""
    # GPT-2 looks for a pad id among its inputs, but not during a real capture.
    model = routed(tiny_model(family, pad_token_id=None))
    backend = dataclasses.replace(PYTORCH, decode_attention=lambda query, *_: query)
    model = LanguageModel(model.module, dataclasses.replace(model.route, backend=backend))
    decoder = Decoder(model, SamplingParams(4, (END,), top_k=5, top_p=0.9), Capacity(2, 1, 2, 3, 64))
    with torch.no_grad(), Operations() as operations:
        decoder._step(2)
    assert "argmax" in operations.names
    assert not operations.names & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh"}
