import runpy

import pytest

from tests.rewards.making import batch, reward_set
from tetherlm.errors import RewardError

FAILS_INSIDE = {
    "our rewards": "log_metric('m', 'high')",
    "the rest of our package": "__import__('tetherlm.text').text.shorten(None, 3)",
    "the standard library": "__import__('json').loads('{')",
    "a library": "__import__('psutil').Process(-1)",
}


@pytest.mark.parametrize("folder", ["project", "site-packages"])
@pytest.mark.parametrize("call", FAILS_INSIDE.values(), ids=FAILS_INSIDE)
def test_the_error_cites_the_users_line(call, folder, tmp_path):
    path = tmp_path / folder / "mine.py"
    path.parent.mkdir()
    path.write_text(f"def reward(log_metric):\n    {call}\n")
    with pytest.raises(RewardError) as caught:
        reward_set(runpy.run_path(str(path))["reward"])(batch("a"))
    assert f"({path}, line 2)" in str(caught.value)
