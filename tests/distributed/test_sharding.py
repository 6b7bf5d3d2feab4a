"""`shard`, with two and three CPU processes."""

import os
import signal

import pytest
import torch

import tetherlm
from tests.distributed.together import PLAIN, in_processes, until, with_fault
from tests.models.families import save_family
from tests.scenarios import (
    StopError,
    assert_equal_to_rounding,
    assert_identical,
    record,
    saved_weights,
    train,
)
from tests.tiny import save_tiny
from tetherlm.trainer import state_files

SHARD = {"shard": True}


def test_three_processes_equal_one_with_uneven_prompts_an_idle_rank_tools_and_lora(
    inputs, unbroken, tmp_path
):
    """An epoch's steps have 3, 3 and 1 prompts. A rank of 2 leaves one process no rows of some weights."""
    scripts = [(train, (inputs, name, tmp_path / name), options | SHARD) for name, options in PLAIN.items()]
    assert in_processes(3, tmp_path, *scripts) == [["finished"] * len(PLAIN)] * 3
    for name, options in PLAIN.items():
        assert_equal_to_rounding(tmp_path / name, unbroken(name, **options))
        assert "gathered_layers" in record(tmp_path / name)["plan"]["parts"]
        newest = max((tmp_path / name / "checkpoints").iterdir())
        assert {file.name[:11] for file in newest.glob("*.safetensors")} == {f"shard-0000{n}" for n in "123"}
        saved = tetherlm.merge(newest, tmp_path / f"{name}-plain")
        assert tetherlm.generate(saved, "a", max_completion_length=9) == tetherlm.generate(
            tmp_path / name, "a", max_completion_length=9
        )


def test_other_kinds_of_model_and_another_reference_equal_one_process(inputs, tmp_path):
    for family in ("qwen3_5_text", "bloom", "deepseek_v3"):
        save_family(family, tmp_path / family)
    short = PLAIN["grpo"] | {"max_steps": 3, "target_kl": None}
    cases = {
        "recurrent": short | {"model": tmp_path / "qwen3_5_text"},
        "plain": short | {"model": tmp_path / "bloom"},
        "experts": short | {"model": tmp_path / "deepseek_v3", "lora_r": 2},
        "teacher": short | {"reference": save_tiny(tmp_path / "teacher-model", seed=4)},
    }
    routers = short | {"model": tmp_path / "deepseek_v3", "dtype": "bfloat16", "max_steps": 2}
    scripts = [
        (train, (inputs, "grpo", tmp_path / name), options | SHARD)
        for name, options in (cases | {"routers": routers}).items()
    ]
    assert in_processes(2, tmp_path, *scripts) == [["finished"] * len(scripts)] * 2
    for name, options in cases.items():
        assert_equal_to_rounding(
            tmp_path / name, train(inputs, "grpo", tmp_path / f"{name}-alone", **options).output_dir
        )
    alone, router = (
        train(inputs, "grpo", tmp_path / "routers-alone", **routers),
        "model.layers.1.mlp.gate.weight",
    )
    assert record(tmp_path / "routers")["result"]["metrics"]["grad_norm"] == pytest.approx(
        alone.metrics["grad_norm"], rel=0.1
    )
    assert not torch.equal(
        saved_weights(tmp_path / "routers")[router],
        dict(save_family("deepseek_v3", tmp_path / "x").state_dict())[router],
    )


def test_a_run_goes_from_whole_to_sharded_to_other_counts_and_back(inputs, unbroken, tmp_path):
    run, options = (inputs, "reuse", tmp_path / "run"), PLAIN["reuse"]
    with pytest.raises(StopError):
        until(1, *run, **options)
    endings = in_processes(2, tmp_path, (until, (3, *run), options | SHARD))
    endings += in_processes(
        3,
        tmp_path,
        (until, (4, *run), options | SHARD),
        (until, (5, *run), options),
        (until, (7, *run), options | SHARD),
    )
    assert all("StopError" in ending for own in endings for ending in own)
    train(*run, **options)
    assert_equal_to_rounding(tmp_path / "run", unbroken("reuse", **options))


def _dying_after_its_shards(*arguments, **options):
    write, saves = state_files.write_shards, []

    def dying(*writing):
        write(*writing)
        saves.append(None)
        if len(saves) == 2 and os.environ["RANK"] == "0":
            signal.raise_signal(signal.SIGKILL)

    state_files.write_shards = dying
    with_fault("none", *arguments, **options)


def test_failures_signals_and_a_kill_in_a_save_change_nothing(inputs, tmp_path):
    run, whole = (inputs, "lora", tmp_path / "run"), (inputs, "lora", tmp_path / "whole")
    scripts = [(with_fault, (fault, *run), SHARD) for fault in ("raise", "SIGTERM")]
    [first, second] = in_processes(
        2, tmp_path, *scripts, (_dying_after_its_shards, run, SHARD | {"save_steps": 1}), statuses=(-9, 0)
    )
    assert first == second[:2] and "up to step 1." in first[0] and "up to step 4." in first[1]
    assert second[2].startswith("RunError: Lost contact") and record(tmp_path / "run")["checkpoint_step"] == 5
    assert (
        in_processes(2, tmp_path, *((with_fault, ("none", *one), SHARD) for one in (run, whole)))
        == [["finished"] * 2] * 2
    )
    assert_identical(tmp_path / "run", tmp_path / "whole")
