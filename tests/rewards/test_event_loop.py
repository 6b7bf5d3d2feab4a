import asyncio
import os
import subprocess
import sys
import threading
import time

import pytest

import tetherlm
from tests.rewards.making import batch, reward_set
from tetherlm.errors import RewardError
from tetherlm.rewards.calling import submit


async def running_loop():
    return asyncio.get_running_loop()


def test_a_semaphore_serves_training_then_evaluation_then_a_tool(tiny_folder, tmp_path):
    semaphore = asyncio.Semaphore(1)

    async def limited():
        async with semaphore:
            await asyncio.sleep(0)
            return 1

    async def reward(completions):
        return await asyncio.gather(*(limited() for _ in completions))

    task = {"model": tiny_folder, "prompts": ["a", "b"], "reward": reward, "max_completion_length": 2}
    assert tetherlm.train_grpo(**task, output_dir=tmp_path, max_steps=1).metrics["reward"] == 1
    assert tetherlm.evaluate(**task)["sampled"]["reward"] == 1
    assert submit(reward("ab")).result() == [1, 1]


def test_a_coroutine_that_exits_does_not_end_the_loop():
    async def exits():
        sys.exit(3)

    loop = submit(running_loop()).result()
    assert isinstance(submit(exits()).exception(), SystemExit)
    assert submit(running_loop()).result() is loop


def test_a_blocked_loop_times_out_and_is_passed_over_until_it_is_free(caplog):
    entered, released = threading.Event(), threading.Event()

    async def blocks():
        entered.set()
        released.wait()

    async def innocent(completions):
        return [1]

    first, blocking = submit(running_loop()).result(), submit(blocks())
    try:
        entered.wait()
        with pytest.raises(RewardError, match="timed out"):
            reward_set(innocent, reward_timeout=0.01)(batch("a"))
        assert "blocking the event loop" in caplog.text
        assert reward_set(innocent)(batch("a")).total == [1]
    finally:
        released.set()
    blocking.result()
    while submit(running_loop()).result() is not first:
        time.sleep(0.001)


FORKS = """
import asyncio, os
from tetherlm.rewards.calling import submit

submit(asyncio.sleep(0)).result()
if os.fork() == 0:
    os._exit(submit(asyncio.sleep(0, 7)).result(60))
print(os.waitstatus_to_exitcode(os.wait()[1]), submit(asyncio.sleep(0, 8)).result(60))
"""


def test_a_forked_process_gets_a_loop_of_its_own():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", FORKS], env=environment, text=True) == "7 8\n"
