"""Dynamic sampling, and advantages of the user's own."""

import pytest

from tests.jobs.grpo.given_rollout import run_on
from tests.jobs.grpo.test_loss import with_k1_sums
from tests.scenarios import StopError, stop_after
from tests.tuning import logged, tune
from tetherlm.errors import RewardError

PROMPTS = [{"prompt": str(number), "number": number} for number in range(7)]


def test_tied_groups_are_replaced_whole_and_a_resumed_run_draws_each_prompt_once(tiny_folder, tmp_path):
    drawn = []

    def odd_ones_tie(number):
        drawn.extend(number[::4])
        return [0.5 if one % 2 else index % 2 for index, one in enumerate(number)]

    options = {
        "prompts": PROMPTS,
        "reward": odd_ones_tie,
        "dynamic_sampling": 9,
        "max_steps": 6,
        "num_iterations": 2,
    }
    tune(tiny_folder, tmp_path / "whole", **options)
    whole, metrics = list(drawn), logged(tmp_path / "whole")
    assert sorted(whole[:7]) == sorted(whole[7:14]) == list(range(7))
    samples = logged(tmp_path / "whole", "samples")
    assert [one["row"] for one in samples[::4]] == [row for row in whole if row % 2 == 0]
    assert sum(line.get("replaced_groups", 0) for line in metrics) == sum(row % 2 for row in whole) > 0
    assert metrics[-1]["epoch"] == len(whole) / 7 and metrics[-1]["kl"] != 0

    drawn.clear()
    for step in (1, 4):
        with pytest.raises(StopError):
            tune(tiny_folder, tmp_path / "resumed", callback=stop_after(step), **options)
    tune(tiny_folder, tmp_path / "resumed", **options)
    assert drawn == whole and logged(tmp_path / "resumed") == metrics


def test_when_the_draws_run_out_tied_groups_fill_the_step(tiny_folder, tmp_path):
    tune(
        tiny_folder, tmp_path, prompts=PROMPTS, reward=lambda number: number, dynamic_sampling=2, max_steps=1
    )
    assert (len(logged(tmp_path, "samples")), logged(tmp_path)[0]["replaced_groups"]) == (12, 3 + 1)


def test_an_advantage_function_replaces_the_mean_and_the_kl_correction_follows():
    given, reference, policy = with_k1_sums([7, 1, 2, 3], [None, 1.0, 2.0, 6.0])
    outcome = run_on(
        given, reference, policy, advantage_function=lambda rewards: [one - max(rewards) for one in rewards]
    )
    assert outcome.advantages == pytest.approx([0, -5 + 0.1, -4, 0 - 0.1], abs=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _: 1 / 0, "raised ZeroDivisionError"),
        (sum, "one finite number"),
        (lambda all: all[1:], "one finite number"),
    ],
)
def test_a_failing_advantage_function_is_named(tiny_folder, tmp_path, function, message):
    with pytest.raises(RewardError, match=f"advantage_function.*{message}"):
        tune(tiny_folder, tmp_path, advantage_function=function)
