import json
import math
import multiprocessing
import os
import resource
import signal
import time
from contextlib import contextmanager, suppress

import pytest
import torch

from tests.processes import command_line, start, status_of, wait_for
from tests.scenarios import STEPS, assert_identical, noisy, record, steps_logged, train
from tests.tuning import PROMPTS, tune
from tetherlm.errors import Interrupted, RewardError, RunError
from tetherlm.jobs.grpo.step import GrpoJob
from tetherlm.jobs.pretrain.step import PretrainJob
from tetherlm.runs.folder import RunFolder
from tetherlm.trainer.optimizer import Optimizer

JOBS = {"reuse": GrpoJob, "ngram": PretrainJob}
REWARD_FILE = """
import os, pathlib, time

def judge(completions, trainer_state):
    if trainer_state.global_step == 2 and pathlib.Path(__file__).with_name("hang").exists():
        pathlib.Path(__file__).with_name("hang").unlink()
        time.sleep(600)
    return [len(text) / (trainer_state.global_step - 3) for text in completions]
"""


@contextmanager
def before_call(owner, name, number, act):
    """Calls `act`, with the same arguments, before call `number` of a method."""
    original, calls = getattr(owner, name), []

    def patched(*arguments, **keywords):
        calls.append(None)
        if len(calls) == number:
            act(*arguments)
        return original(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, patched)
        yield


@pytest.fixture
def no_best(monkeypatch):
    """So that the first model to be saved is the last step's."""
    monkeypatch.setattr("tetherlm.training.best.is_better", lambda *_: False)


def ctrl_c_twice(*_):
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("scenario", JOBS)
def test_ctrl_c_in_every_phase_keeps_the_finished_steps(inputs, unbroken, no_best, tmp_path, scenario):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    for owner, name, call, saved, logged_steps, note in [
        (JOBS[scenario], "evaluate", 1, None, 0, "No step was saved"),
        (Optimizer, "attach_gradient", 2, None, 0, "No step was saved"),
        (Optimizer, "step", 1, 1, 1, "saved up to step 1"),
        (JOBS[scenario], "evaluate", 1, 3, 2, "saved up to step 3"),
        (RunFolder, "save_checkpoint", 1, 4, 4, "saved up to step 4"),
        (RunFolder, "commit_step", 1, 5, 5, "saved up to step 5"),
        (JOBS[scenario], "evaluate", 2, STEPS, STEPS - 1, "saved up to step 8"),
        (RunFolder, "save_model", 1, STEPS, STEPS, "had finished"),
    ]:
        with before_call(owner, name, call, ctrl_c_twice), pytest.raises(Interrupted) as stop:
            train(inputs, scenario, tmp_path, save_steps=4)
        assert (record(tmp_path)["checkpoint_step"], len(steps_logged(tmp_path))) == (saved, logged_steps)
        assert stop.value.exit_status == 130 and note in stop.value.__notes__[0]
    assert_identical(tmp_path, unbroken(scenario))
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers


def _raises(count):
    raise KeyError("answer")


def _swallows_sigterm(count):
    with suppress(BaseException):
        signal.raise_signal(signal.SIGTERM)
    return [0.0] * count


def test_a_reward_that_fails_in_any_way_never_reaches_the_weights(inputs, unbroken, tmp_path):
    faults = {}

    def reward(completions, trainer_state):
        return faults.get(trainer_state.global_step, lambda _: noisy(completions))(len(completions))

    reward.__name__ = "noisy"
    for done, fault, error, message in [
        (1, _raises, RewardError, "'noisy' raised KeyError"),
        (2, lambda count: [math.inf] * count, RewardError, r"'noisy' returned inf for list\[\d\]"),
        (2, lambda count: [math.nan] * count, RewardError, "returned nan"),
        (2, lambda count: 1.0, RewardError, "not a list"),
        (4, lambda count: ["good"] * count, RewardError, "returned 'good'"),
        (4, lambda count: [1.0], RewardError, "returned 1 values"),
        (5, _swallows_sigterm, Interrupted, None),
        (7, lambda count: time.sleep(600), RewardError, "timed out"),
    ]:
        faults.clear()
        faults[done] = fault
        with pytest.raises(error, match=message):
            train(inputs, "grpo", tmp_path, reward=reward, reward_timeout=0.5 if done == 7 else 600)
        assert record(tmp_path)["checkpoint_step"] == steps_logged(tmp_path)[-1] == done
    faults.clear()
    train(inputs, "grpo", tmp_path, reward=reward)
    assert_identical(tmp_path, unbroken("grpo"))


def _sleeps(started):
    started.set()
    time.sleep(60)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_reward_can_terminate_a_worker_that_it_forked(inputs, tmp_path):
    forks, statuses = multiprocessing.get_context("fork"), []

    def reward(completions):
        started = forks.Event()
        worker = forks.Process(target=_sleeps, args=(started,))
        worker.start()
        started.wait()
        worker.terminate()
        statuses.append(status_of(worker))
        return noisy(completions)

    tune(inputs / "model", tmp_path, reward=reward, max_steps=1)
    assert statuses == [-signal.SIGTERM]


def _poison_gradient(optimizer):
    next(iter(optimizer.masters.values())).grad.view(-1)[0] = math.inf


def _fail_halfway(optimizer):
    with torch.no_grad():
        next(iter(optimizer.masters.values())).add_(1)
    raise MemoryError


@pytest.mark.parametrize("scenario", JOBS)
def test_a_bad_gradient_or_half_an_update_is_never_saved(inputs, unbroken, tmp_path, scenario):
    with (
        before_call(Optimizer, "clip_gradient", 3, _poison_gradient),
        pytest.raises(RunError, match="norm inf, so the step was not taken") as stop,
    ):
        train(inputs, scenario, tmp_path, overwrite=True)
    assert "step 2. The same command, without --overwrite, goes on" in stop.value.__notes__[0]
    # The first call is the checkpoint's loading.
    with (
        before_call(Optimizer, "_round_into_model", 3, _fail_halfway),
        pytest.raises(RunError, match="Memory ran out"),
    ):
        train(inputs, scenario, tmp_path)
    assert record(tmp_path)["checkpoint_step"] == 2
    train(inputs, scenario, tmp_path)
    assert_identical(tmp_path, unbroken(scenario))


@contextmanager
def no_room_from(owner, name, call, size):
    """From that call on, the kernel fails writes past `size` bytes of a file, as a full disk would."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with before_call(
            owner, name, call, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        ):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("scenario", JOBS)
def test_a_full_disk_keeps_what_was_saved(inputs, unbroken, no_best, tmp_path, capsys, scenario):
    for name, call, size, action, saved in [
        ("save_checkpoint", 2, 3000, "save the checkpoint of step 4", 2),
        ("commit_step", 3, 10, "write the logs", 4),
        ("save_model", 1, 1000, "save the model", STEPS),
    ]:
        with pytest.raises(RunError, match=action) as stop, no_room_from(RunFolder, name, call, size):
            train(inputs, scenario, tmp_path, save_steps=2)
        assert f"saved up to step {saved}." in stop.value.__notes__[0]
        assert record(tmp_path)["checkpoint_step"] == saved
    train(inputs, scenario, tmp_path)
    assert_identical(tmp_path, unbroken(scenario))


def test_the_command_stops_is_refused_fails_and_finishes_with_the_right_statuses(inputs, tmp_path):
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    reward, hang, run = tmp_path / "judge.py", tmp_path / "hang", tmp_path / "run"
    reward.write_text(REWARD_FILE)
    command = [
        "grpo",
        "--model",
        inputs / "model",
        "--prompts",
        tmp_path / "prompts.jsonl",
        "--output-dir",
        run,
    ]
    command += ["--reward", f"{reward}:judge", "--max-steps", 4, "--max-completion-length", 3]
    command += ["--num-generations", 2, "--device", "cpu"]

    def expect(process, output, status, *phrases):
        actual, text = status_of(process), (tmp_path / output).read_text()
        assert actual == status and all(phrase in text for phrase in phrases) and "Traceback" not in text, (
            text
        )

    def again(*flags):
        return start(command_line, [*command, *flags], tmp_path / "again"), "again"

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        hang.touch()
        first = start(command_line, command, tmp_path / "first")
        wait_for(lambda: not hang.exists(), first.is_alive)
        if number == signal.SIGTERM:
            expect(*again("--overwrite"), 2, f"in use by another run (process {first.pid} ")
        os.kill(first.pid, number)
        expect(first, "first", 128 + number, "Interrupted.\nThe run is saved up to step 2.")
    expect(*again(), 1, "ZeroDivisionError", "saved up to step 3", "--allow-changed-reward")
    reward.write_text(REWARD_FILE.replace("- 3", "+ 1"))
    expect(*again(), 2, "content of reward changed", "--allow-changed-reward")
    expect(*again("--allow-changed-reward"), 0, "Resuming after step 3", "Finished 4 steps")
    expect(*again(), 0, "has finished")
    assert steps_logged(run) == [1, 2, 3, 4]


def test_sigterm_to_the_pretrain_command_saves(inputs, tmp_path):
    run = tmp_path / "run"
    command = ["pretrain", "--corpus", inputs / "text.txt", "--output-dir", run, "--max-steps", 10**6]
    process = start(command_line, [*command, "--width", 8, "--device", "cpu"], tmp_path / "output")
    metrics = run / "metrics.jsonl"
    try:
        wait_for(lambda: metrics.exists() and metrics.stat().st_size, process.is_alive)
    finally:
        process.terminate()
    assert status_of(process) == 143
    saved = record(run)["checkpoint_step"]
    assert f"Interrupted.\nThe run is saved up to step {saved}." in (tmp_path / "output").read_text()
    assert saved >= steps_logged(run)[-1]


def test_a_report_that_cannot_be_written_costs_no_run(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("tetherlm.report.render", lambda runs: 1 / 0)
    train(inputs, "ngram", tmp_path, max_steps=1)
    assert record(tmp_path)["status"] == "finished"
    assert not (tmp_path / "report.html").exists()
