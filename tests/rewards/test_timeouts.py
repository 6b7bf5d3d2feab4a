"""None of these rewards ever returns by itself, so a test passes only if the timeout ends the wait."""

import asyncio
import contextlib
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rewards.making import batch, reward_set
from tetherlm.errors import RewardError
from tetherlm.rewards import calling


@pytest.fixture(autouse=True)
def as_in_a_process_with_no_async_tool(monkeypatch):
    monkeypatch.setattr(calling, "_loops", [])


# pytest-timeout's other method would take SIGALRM, which some of these rewards use.
pytestmark = pytest.mark.timeout(120, method="thread")


def sleeps(completions):
    time.sleep(1e6)


def waits_for_a_lock(completions):
    threading.Event().wait()


def waits_for_a_process(completions):
    subprocess.run([sys.executable, "-S", "-c", "import time; time.sleep(1e6)"])


def spins(completions):
    while True:
        pass


def holds_the_gil(completions):
    re.match(r"(a+)+$", "a" * 99 + "b")


def retries_on_anything(completions):
    while True:
        try:  # noqa: SIM105
            time.sleep(1e6)
        except:  # noqa: E722
            pass


def hides_the_interruption(completions):
    with contextlib.suppress(BaseException):
        time.sleep(1e6)
    return [0]


def sets_its_own_alarm(completions):
    signal.alarm(1000)
    time.sleep(1e6)


async def awaits(completions):
    await asyncio.Event().wait()


async def blocks_the_loop(completions):
    time.sleep(1e6)


async def ignores_cancelling(completions):
    for _ in range(3):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1e6)


@pytest.mark.parametrize(
    "reward",
    [
        sleeps,
        waits_for_a_lock,
        waits_for_a_process,
        spins,
        holds_the_gil,
        retries_on_anything,
        hides_the_interruption,
        sets_its_own_alarm,
        awaits,
        blocks_the_loop,
        ignores_cancelling,
    ],
)
def test_the_wait_ends_and_nothing_is_left_armed(reward):
    tracer = sys.gettrace()
    with pytest.raises(RewardError, match=rf"'{reward.__name__}' timed out after 0.05 s.*--reward-timeout"):
        reward_set(reward, reward_timeout=0.05)(batch("a"))
    assert signal.getitimer(signal.ITIMER_REAL) == signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert sys.gettrace() is tracer


def test_the_message_shows_where_it_was_stuck():
    line = sleeps.__code__.co_firstlineno + 1
    with pytest.raises(RewardError, match=rf"test_timeouts.py, line {line}\)"):
        reward_set(sleeps, reward_timeout=0.2)(batch("a"))


def test_a_grader_can_use_sigalrm_for_its_own_limit():
    def give_up(*_):
        raise TimeoutError

    def grader(completions):
        before = signal.signal(signal.SIGALRM, give_up)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(1e6)
        except TimeoutError:
            return [-1]
        finally:
            signal.signal(signal.SIGALRM, before)

    assert reward_set(grader)(batch("a")).total == [-1]


def test_the_callers_own_alarm_is_kept():
    signal.alarm(1000)
    reward_set("finished")(batch("a"))
    assert signal.alarm(0) > 0


@pytest.mark.parametrize("hang", [awaits, blocks_the_loop])
def test_with_skip_the_next_step_is_scored(hang):
    async def once(completions):
        if completions == ["hang"]:
            await hang(completions)
        return [1]

    rewards = reward_set(once, reward_timeout=0.5, on_reward_error="skip")
    assert [rewards(batch(text)).total for text in ("hang", "fine")] == [[None], [1]]


@pytest.mark.parametrize("reward", [spins, awaits])
def test_away_from_the_main_thread(reward):
    with ThreadPoolExecutor(1) as pool, pytest.raises(RewardError, match="timed out"):
        pool.submit(reward_set(reward, reward_timeout=0.05), batch("a")).result()


def test_inside_a_running_event_loop():
    released = threading.Event()

    async def stuck(completions):
        released.wait()

    async def as_in_a_notebook():
        reward_set(stuck, reward_timeout=0.05)(batch("a"))

    with pytest.raises(RewardError, match="timed out"):
        asyncio.run(as_in_a_notebook())
    released.set()


def test_an_async_grader_can_set_a_signal_handler_as_math_verify_does():
    async def grader(completions):
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return [1]

    assert reward_set(grader)(batch("a")).total == [1]


def test_ctrl_c_cancels_the_async_rewards_and_leaves_the_loop_usable():
    cancelled = []

    async def waits(completions):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    async def interrupts(completions):
        if completions == ["stop"]:
            asyncio.get_running_loop().call_soon(signal.default_int_handler, signal.SIGINT, None)
        return [1]

    with pytest.raises(KeyboardInterrupt):
        reward_set(waits, interrupts, on_reward_error="skip")(batch("stop"))
    assert cancelled
    assert reward_set(interrupts)(batch("a")).total == [1]
