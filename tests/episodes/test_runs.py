"""An agent's run under a tight plan and under kills. Two processes are in tests/distributed."""

import random
from unittest import mock

from tests.processes import kill_at_random
from tests.scenarios import assert_equal_to_rounding, train
from tests.tuning import logged
from tetherlm.memory.plan import Plan
from tetherlm.memory.planner import Planner


def test_the_scenario_has_calls_replies_and_a_kl(unbroken):
    roles = {
        message["role"] for sample in logged(unbroken("agent"), "samples") for message in sample["messages"]
    }
    assert roles == {"assistant", "tool", "user"}
    assert all(line["sampler_gap"] < 1e-4 for line in logged(unbroken("agent"))[::2])
    assert logged(unbroken("agent"))[-1]["kl"] != 0


def test_the_smallest_plan_changes_nothing(inputs, unbroken, tmp_path):
    with mock.patch.object(Planner, "_choose", return_value=Plan(1, 1, 1, 1, 1)):
        train(inputs, "agent", tmp_path)
    assert_equal_to_rounding(tmp_path, unbroken("agent"))


def test_a_killed_run_resumes_in_the_middle_of_a_rollout(inputs, unbroken, tmp_path):
    assert kill_at_random(random.Random(0), inputs, "agent", tmp_path, save_steps=3)
    train(inputs, "agent", tmp_path)
    assert_equal_to_rounding(tmp_path, unbroken("agent"))
