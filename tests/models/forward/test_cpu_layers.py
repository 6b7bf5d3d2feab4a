"""The CPU's faster layers in whole models: fused kernels, and gradients added in place."""

import shutil
from collections import Counter
from contextlib import closing

import pytest
import torch

from tests.models.comparing import (
    EPISODES,
    assert_close,
    assert_samples_as_stock,
    assert_scores_as_stock,
    expected_logps,
    routed,
    warnings_in,
)
from tests.models.forward.test_scoring import WIDE, assert_reference_is_identical, trained_adapter
from tests.scenarios import assert_equal_to_rounding, record
from tests.tiny import HYBRID, save_tiny, tiny_model
from tests.tuning import tune
from tetherlm.distributed.world import World
from tetherlm.models.forward.route import Route
from tetherlm.ops import linear
from tetherlm.ops.episode import Episode
from tetherlm.ops.native import backend, library, pointwise
from tetherlm.trainer.optimizer import AdamOptions, Optimizer

needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")


@needs_a_compiler
@pytest.mark.parametrize(
    ("family", "shape", "fused"),
    [
        ("llama", WIDE, {"rms_norm", "swiglu", "rotate"}),
        ("qwen3", WIDE, {"rms_norm", "swiglu", "rotate"}),
        ("gemma2", {}, {"rms_norm", "rotate"}),
        ("qwen3_5_text", HYBRID, {"rms_norm", "swiglu"}),
        # Its rotation has Llama's code around a helper that differs.
        ("cohere", {}, {"swiglu"}),
        ("gpt2", {}, set()),
    ],
)
def test_what_is_fused_equals_the_stock_forward(family, shape, fused, caplog, monkeypatch):
    calls = Counter()
    monkeypatch.setattr(
        pointwise, "call", lambda name, *rest: calls.update([name]) or library.call(name, *rest)
    )
    model = routed(tiny_model(family, **shape), kernels=backend.CPU)
    assert (str(model.route), warnings_in(caplog)) == ("fast, kernels", [])
    assert {name for name in calls if "backward" not in name} == fused
    assert_scores_as_stock(model, checkpointing=family == "qwen3")
    assert_samples_as_stock(model)
    assert_reference_is_identical(model)


@needs_a_compiler
def test_in_bfloat16_the_kernels_pass_the_check_and_the_reference_is_identical():
    model = routed(trained_adapter(tiny_model(**WIDE).bfloat16()), kernels=backend.CPU)
    assert model.route.kernels == Route(backend=backend.CPU).kernels
    assert_reference_is_identical(model)


@pytest.mark.parametrize(("keeps_logits", "prefers_onednn"), [(False, False), (True, linear._HAS_ONEDNN)])
def test_gradients_added_in_place_equal_autograds(keeps_logits, prefers_onednn, monkeypatch):
    monkeypatch.setattr(linear, "_PREFERS_ONEDNN", prefers_onednn)
    model, episodes = (
        routed(tiny_model(**WIDE, tie_word_embeddings=True)),
        [*EPISODES, Episode([0, 0], [4])],
    )
    weights = dict(model.module.named_parameters())
    expected = torch.autograd.grad(2 * expected_logps(model.module, episodes).mean(), list(weights.values()))
    with closing(
        Optimizer(dict(model.module.named_parameters()), weights, World(model.device), AdamOptions())
    ):
        for _ in range(2):
            model.score(episodes, 1.0, 1, keeps_logits=keeps_logits).logps.mean().backward()
        for weight, wanted in zip(weights.values(), expected, strict=True):
            assert_close(weight.grad, wanted)


@needs_a_compiler
def test_a_run_with_no_compiler_says_so_and_ends_the_same(tmp_path, monkeypatch, capsys):
    model = save_tiny(tmp_path / "model", **WIDE)
    tune(model, tmp_path / "kernels", max_steps=2, learning_rate=1e-5)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("tetherlm.trainer.loading.library", library.library.__wrapped__)
    tune(model, tmp_path / "none", max_steps=2, learning_rate=1e-5)
    assert capsys.readouterr().err.count("With a C compiler") == 1
    with_kernels, without = (record(tmp_path / name) for name in ("kernels", "none"))
    assert (with_kernels["path"], without["path"]) == ("fast, kernels", "fast")
    assert_equal_to_rounding(tmp_path / "none", tmp_path / "kernels")
