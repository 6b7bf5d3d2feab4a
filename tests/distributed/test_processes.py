"""Two CPU processes, on the loopback interface."""

import json
import os
import signal
import subprocess
import sys

import pytest
from torch import distributed

import tetherlm
from tests.distributed.together import LOOPBACK, PLAIN, free_port, in_processes, until, with_fault
from tests.processes import wait_for
from tests.scenarios import (
    StopError,
    assert_equal_to_rounding,
    assert_identical,
    record,
    steps_logged,
    train,
)
from tests.tuning import PROMPTS, digit_share, logged
from tetherlm.errors import InputError, RunError
from tetherlm.trainer.optimizer import Optimizer


def test_two_processes_equal_one_though_the_work_divides_unevenly(inputs, unbroken, tmp_path):
    """An epoch's steps have 3, 3 and 1 prompts, so in the last a process has none."""
    scripts = [(train, (inputs, name, tmp_path / name), options) for name, options in PLAIN.items()]
    assert in_processes(2, tmp_path, *scripts) == [["finished"] * len(PLAIN)] * 2
    for name, options in PLAIN.items():
        assert_equal_to_rounding(tmp_path / name, unbroken(name, **options))
        assert record(tmp_path / name)["device"].endswith("2 processes")


def _evaluate_and_generate(model, folder):
    rank, rewarded = os.environ.get("RANK", "alone"), []
    options = {"prompts": PROMPTS, "num_generations": 2, "max_completion_length": 4, "device": "cpu"}

    def reward(completions):
        rewarded.extend(completions)
        return digit_share(completions)

    figures = tetherlm.evaluate(model=model, reward=reward, output=folder / "eval.jsonl", **options)
    tetherlm.generate(model, output=folder / "generate.jsonl", **options)
    (folder / rank).write_text(json.dumps([figures, len(rewarded)]))


def test_eval_and_generate_share_out_their_rows_and_one_process_writes(tiny_folder, tmp_path):
    two, one = tmp_path / "two", tmp_path / "one"
    assert in_processes(2, tmp_path, (_evaluate_and_generate, (tiny_folder, two), {})) == [["finished"]] * 2
    _evaluate_and_generate(tiny_folder, one)
    first, second, alone = (json.loads(path.read_text()) for path in (two / "0", two / "1", one / "alone"))
    assert first[0] == second[0] == alone[0]
    assert first[1] + second[1] == alone[1] and second[1] > 0
    for name in ("eval", "generate"):
        ours, theirs = ([row | {"logprob": 0} for row in logged(folder, name)] for folder in (two, one))
        assert ours == theirs and len(ours) == 2 * len(PROMPTS)


def _evaluating_in_a_callback(inputs, folder):
    def callback(_):
        tetherlm.evaluate(model=inputs / "model", prompts=["a"], reward="length", max_completion_length=2)

    train(inputs, "sft", folder, max_steps=1, callback=callback)


def test_a_job_that_a_callback_starts_runs_alone(inputs, tmp_path):
    script = _evaluating_in_a_callback, (inputs, tmp_path / "run"), {}
    assert in_processes(2, tmp_path, script) == [["finished"]] * 2


def _in_a_group_of_its_own(store, *arguments, **options):
    distributed.init_process_group("gloo", f"file://{store}", rank=int(os.environ["RANK"]), world_size=2)
    until(*arguments, **options)


def test_a_checkpoint_resumes_with_more_processes_and_with_fewer(inputs, unbroken, tmp_path):
    for name in ("reuse", "ngram"):
        with pytest.raises(StopError):
            until(1, inputs, name, tmp_path / name, **PLAIN[name])
    first, second = in_processes(
        2,
        tmp_path,
        (
            _in_a_group_of_its_own,
            (tmp_path / "store", 5, inputs, "reuse", tmp_path / "reuse"),
            PLAIN["reuse"],
        ),
        (until, (5, inputs, "ngram", tmp_path / "ngram"), {}),
    )
    assert all("StopError" in ending and "saved up to step 5" in ending for ending in first + second)
    for name in ("reuse", "ngram"):
        train(inputs, name, tmp_path / name, **PLAIN[name])
        assert_equal_to_rounding(tmp_path / name, unbroken(name, **PLAIN[name]))


def _with_own_prompts(*arguments):
    train(*arguments, prompts=PROMPTS[int(os.environ["RANK"]) :: 2])


def test_trouble_in_one_process_stops_both_and_loses_nothing(inputs, tmp_path):
    run, whole = (inputs, "lora", tmp_path / "run"), (inputs, "lora", tmp_path / "whole")
    scripts = [(with_fault, (fault, *run), {}) for fault in ("raise", "SIGTERM", "none")]
    scripts += [
        (with_fault, ("none", *whole), {}),
        (_with_own_prompts, (inputs, "lora", tmp_path / "x"), {}),
    ]
    first, second = in_processes(2, tmp_path, *scripts)
    assert first == second
    assert "RewardError: The reward 'faulty' raised KeyError" in first[0] and "up to step 1." in first[0]
    assert first[1].startswith("Interrupted") and "up to step 4." in first[1]
    assert "differ in: prompts" in first[4]
    assert_identical(tmp_path / "run", tmp_path / "whole")


def _dying_in_an_update(*arguments, **options):
    step = Optimizer.step

    def dying(optimizer, rate):
        if optimizer.steps == 4 and os.environ["RANK"] == "0":
            signal.raise_signal(signal.SIGKILL)
        step(optimizer, rate)

    Optimizer.step = dying
    train(*arguments, **options)


@pytest.mark.parametrize(
    ("script", "scenario", "statuses"),
    [((with_fault, "SIGKILL"), "lora", (0, -9)), ((_dying_in_an_update,), "ngram", (-9, 0))],
)
def test_a_process_that_dies_ends_the_other_with_an_error(inputs, tmp_path, script, scenario, statuses):
    arguments = (*script[1:], inputs, scenario, tmp_path / "run")
    [[ending]] = in_processes(2, tmp_path, (script[0], arguments, {"save_steps": 3}), statuses=statuses)
    assert ending.startswith("RunError: Lost contact") and "saved up to step 3." in ending
    assert record(tmp_path / "run")["checkpoint_step"] == 3


def test_a_wrong_launch_is_explained(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RunError, match=r"with torchrun .* or unset WORLD_SIZE"):
        train(inputs, "ngram", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        train(inputs, "ngram", tmp_path, device="cuda:0")


def test_sigterm_to_torchrun_saves(inputs, tmp_path):
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    run = tmp_path / "run"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "tetherlm", "grpo"]
    command += ["--model", inputs / "model", "--prompts", tmp_path / "prompts.jsonl", "--reward", "length"]
    command += [
        "--output-dir",
        run,
        "--max-steps",
        "100000",
        "--max-completion-length",
        "4",
        "--device",
        "cpu",
    ]
    metrics = run / "metrics.jsonl"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | LOOPBACK) as torchrun:
        try:
            wait_for(lambda: metrics.exists() and metrics.stat().st_size, lambda: torchrun.poll() is None)
        finally:
            torchrun.terminate()
        messages = torchrun.communicate(timeout=120)[1]
    last = steps_logged(run)[-1]
    assert (record(run)["status"], record(run)["checkpoint_step"]) == ("stopped", last)
    assert f"The run is saved up to step {last}." in messages and torchrun.returncode != 0
