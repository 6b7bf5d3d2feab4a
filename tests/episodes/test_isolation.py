import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import psutil
import pytest

from tests.episodes.calls import result, tool_set
from tests.episodes.scripted import add, call, play
from tests.tuning import logged
from tetherlm.episodes.watchdog import Watchdog
from tetherlm.errors import RewardError

POWER = """
import os
from tests.episodes.calls import result, tool_set
from tetherlm.episodes import watchdog

def power(n):
    print(os.getpid(), flush=True)
    return n ** n ** n

watchdog._GRACE_SECONDS = 0.1
with tool_set(tools=power, **{options}) as tools:
    while True:
        result(tools, "power", n=9)
"""


def wait_until_ended(process):
    """pytest's timeout fails the test if it never ends. An orphan may stay a zombie."""
    try:
        while psutil.Process(process).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass


def test_a_tool_that_holds_the_gil_or_crashes_gives_an_error_and_leaves_no_process(tmp_path):
    def power(n):
        helper = subprocess.Popen(["sleep", "1000"])
        (tmp_path / "pids").write_text(f"{os.getpid()} {helper.pid}")
        return n**n**n

    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    (tmp_path / "pids").touch()
    with tool_set(tools=power, isolate_tools=True, tool_timeout=0.2) as tools:
        while not (tmp_path / "pids").read_text():  # On a busy machine it may time out before it starts.
            assert result(tools, "power", n=9) == "{'error': 'Timed out after 0.2 s.'}"
        for pid in (tmp_path / "pids").read_text().split():
            wait_until_ended(int(pid))
    with tool_set(tools=[crash, add], isolate_tools=True) as tools:
        assert "process has ended" in result(tools, "crash")
        assert result(tools, "add", a=1, b=2) == "3"


def test_without_isolation_that_tool_ends_the_process_and_is_named():
    ended = subprocess.run(
        [sys.executable, "-c", POWER.format(options={"tool_timeout": 0.5})], capture_output=True, text=True
    )
    assert ended.returncode == -signal.SIGKILL
    assert "power is past tool_timeout" in ended.stderr and "--isolate-tools" in ended.stderr


def test_nothing_watches_an_isolated_tool_which_cannot_be_what_holds_the_gil():
    with (
        tool_set(tools=add, isolate_tools=True) as tools,
        mock.patch.object(Watchdog, "watching") as watching,
    ):
        assert result(tools, "add", a=1, b=2) == "3"
    assert not watching.called


def test_a_child_ends_when_the_trainer_is_killed():
    command = [sys.executable, "-c", POWER.format(options={"isolate_tools": True})]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as trainer:
        child = int(trainer.stdout.readline())
        trainer.kill()
    assert child != trainer.pid
    wait_until_ended(child)


def test_isolated_calls_do_not_repeat_each_others_random_numbers():
    def draw():
        return np.random.random()

    with tool_set(tools=draw, isolate_tools=True) as tools:
        assert result(tools, "draw") != result(tools, "draw")


class Counter:
    def __init__(self):
        self.total, self.pid = random.randrange(1000), os.getpid()

    async def reset(self, seed):
        return f"{seed} {np.random.randint(1000)}"

    def bump(self, by: int) -> int:
        """Adds.

        Args:
            by: How much.
        """
        self.total += by
        return self.total

    def user_reply(self, message):
        return "again" if message == "a" else None

    async def get_reward(self):
        await asyncio.sleep(0)
        return self.total / 1000


def test_isolation_changes_no_result_and_may_be_turned_on_at_a_resume(tmp_path):
    pids = []

    def reads(environments):
        pids.append({one.pid for one in environments})
        return [one.total + isinstance(one, Counter) + hasattr(one, "nothing") for one in environments]

    turns = [call("bump", '{"by": 2}') + call("bump", "{}"), "a", "b"]
    options = {"environment_factory": Counter, "reward": reads, "max_completion_length": 400}
    before = set(psutil.Process().children())
    for name, steps, isolates in (("plain", 2, False), ("mixed", 1, False), ("mixed", 2, True)):
        play(tmp_path / name, turns, max_steps=steps, isolate_tools=isolates, **options)
    plain, mixed = (
        [(one["prompt"], one["messages"], one["rewards"]) for one in logged(tmp_path / name, "samples")]
        for name in ("plain", "mixed")
    )
    assert plain == mixed and len(plain[-1][1]) == 6
    assert pids[0] == {os.getpid()} and os.getpid() not in pids[-1]
    assert set(psutil.Process().children()) <= before


def test_an_isolated_environments_failure_cites_its_line(tmp_path):
    class Broken:
        def reset(self):
            pass

        def user_reply(self, message):
            raise KeyError("lost")

    with pytest.raises(
        RewardError, match=r"Broken.user_reply raised KeyError: 'lost' \(.*test_isolation.py, line"
    ):
        play(tmp_path, ["a"], environment_factory=Broken, isolate_tools=True)
