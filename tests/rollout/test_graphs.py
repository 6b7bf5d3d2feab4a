"""Giving up compiled layers that fail, and what a decode step must never do if it is to be captured."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.models.comparing import (
    routed,
)
from tests.scenarios import assert_equal_to_rounding, record
from tests.tiny import END, FAST_FAMILIES, tiny_model
from tests.tuning import tune
from tetherlm.models.forward import layers
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.backend import PYTORCH
from tetherlm.rollout.check import choose_route
from tetherlm.rollout.decoder import Decoder
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity
from tetherlm.trainer import loading as opening


def tune_with(monkeypatch, model, folder, **optimizations):
    monkeypatch.setattr(
        opening, "choose_route", lambda module, longest, _: choose_route(module, longest, **optimizations)
    )
    tune(model, folder, max_steps=2)
    return record(folder)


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
