"""What rewards get from episodes with many turns, and from their environments."""

import asyncio
import copy

import pytest

from tests.rewards.making import batch, reward_set
from tetherlm.errors import InputError, RewardError

TURNS = [
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "add", "arguments": {"a": 3}}}],
    },
    {"role": "tool", "name": "add", "content": "3"},
    {"role": "assistant", "content": "7"},
]


class Game:
    def __init__(self, score):
        self.score = score

    def get_reward(self):
        return 1 / self.score


class LongGame(Game):
    pass


class Judged:
    def __init__(self, meeting):
        self.meeting = meeting

    async def get_reward(self):
        await self.meeting.wait()
        return 5


def test_functions_get_copies_of_the_turns_and_built_in_rewards_read_the_text():
    def careless(completions):
        assert completions == [TURNS]
        completions[0][0]["tool_calls"].clear()
        return [len(completions[0])]

    rows = batch("7", messages=[copy.deepcopy(TURNS)], answer=7)
    assert list(reward_set(careless, careless, "exact")(rows).by_function.values()) == [[3], [3], [1]]


def test_functions_get_the_environments_themselves_and_only_if_there_are_some():
    given, games = [], [Game(1)]
    rewards = reward_set(lambda **keywords: given.append(keywords) or [0])
    rewards(batch("a", environments=games, columns=[{"environments": "a column"}]))
    rewards(batch("a"))
    rewards(batch("a", columns=[{"environments": "a column"}]))
    assert given[0]["environments"][0] is games[0]
    assert "environments" not in given[1] and given[2]["environments"] == ["a column"]


def test_a_function_may_require_environments_only_if_the_job_has_some():
    reward_set(lambda environments: 0, environment_factory=Game).check_columns([])
    with pytest.raises(InputError, match=r"'environments'.*--environment-factory"):
        reward_set(lambda environments: 0).check_columns([])


def test_get_reward_is_one_more_reward_of_weight_1_for_exactly_its_class():
    rewards = reward_set("finished", reward_weights=10, environment_rewards=[Game, Judged, Game])
    meeting = asyncio.Barrier(2)  # Passed only if the two are awaited side by side.
    scores = rewards(batch(*"abcd", environments=[Game(2), Judged(meeting), LongGame(4), Judged(meeting)]))
    assert rewards.labels == ["finished", "environment:Game", "environment:Judged"]
    assert scores.by_function["Game"] == [0.5, None, None, None]
    assert scores.by_function["Judged"] == [None, 5, None, 5]
    assert scores.total == [10.5, 15, 10, 15]


def test_get_reward_may_be_the_only_reward():
    rewards = reward_set(environment_rewards=[Game])
    assert rewards(batch("a", "b", environments=[Game(4), object()])).total == [0.25, None]


@pytest.mark.parametrize(
    ("environment", "message"),
    [(Game(0), "'Game' raised ZeroDivisionError"), (Judged(asyncio.Event()), "'Judged' timed out")],
)
def test_get_reward_fails_as_any_reward_does(environment, message):
    options = {
        "environment_rewards": [type(environment)],
        "reward_timeout": 0.05 if "timed" in message else 60,
    }
    rows = batch("a", environments=[environment])
    with pytest.raises(RewardError, match=message):
        reward_set(**options)(rows)
    assert reward_set(**options, on_reward_error="skip")(rows).total == [None]
