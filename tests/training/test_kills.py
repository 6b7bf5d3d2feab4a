import os
import random
import signal
from pathlib import Path

import pytest

from tests.processes import kill_at_random, start, status_of
from tests.scenarios import assert_identical, record, train


@pytest.mark.parametrize("scenario", ["reuse", "stale", "ngram"])
def test_kills_at_random_moments_change_nothing(inputs, unbroken, tmp_path, scenario):
    chance, options = random.Random(scenario), {"max_steps": 14, "save_steps": 1}
    assert all(kill_at_random(chance, inputs, scenario, tmp_path, **options) for _ in range(3))
    train(inputs, scenario, tmp_path, **options)
    assert_identical(tmp_path, unbroken(scenario, max_steps=14))


def _dying_before_rename(name, *arguments, **options):
    rename = Path.rename

    def dying(path, target):
        if target.name == name:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(path, target)

    Path.rename = dying
    train(*arguments, **options)


@pytest.mark.parametrize("scenario", ["lora", "ngram"])
def test_kills_during_the_first_a_later_and_the_last_saves(inputs, unbroken, tmp_path, scenario):
    for name, saved in (("step-00000003", None), ("step-00000006", 3), ("step-00000008", 6), ("model", 8)):
        process = start(_dying_before_rename, name, inputs, scenario, tmp_path, save_steps=3)
        assert status_of(process) == -signal.SIGKILL
        assert record(tmp_path)["checkpoint_step"] == saved
        assert not (tmp_path / "model").exists()
    train(inputs, scenario, tmp_path)
    assert_identical(tmp_path, unbroken(scenario))
