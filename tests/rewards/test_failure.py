import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.rewards.making import batch, reward_set
from tetherlm.errors import RewardError
from tetherlm.rewards.failure import mask_secrets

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


LEAKS = [
    "GET https://host/v1?api_key={}&q=1 failed",
    "https://host/a?q=1&key={}",
    "x-api-key: {}",
    "Client(token='{}')",
    "api_key = '{}'",
    "https://host/a?X-Amz-Signature={} expired",
    "{{'Authorization': 'Bearer {}'}}",
    "Illegal header value b'Bearer {}'",
    "Authorization: Basic {}",
    '{{"x-api-key": "{}"}}',
    "postgresql://me:{}@db:5432/name",
    "redis://:{}@cache",
    "host=db password={} user=me",
]


@given(st.text("aZ09_.+-", min_size=4, max_size=40))
def test_a_secret_is_masked_and_nothing_else_is(ending):
    for leak in LEAKS:
        assert mask_secrets(leak.format(f"sk1{ending}")) == leak.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'token'",
        "Missing bearer token.",
        "http://localhost:8000/users/@me?page=2&max_tokens=5",
        "Invalid password: too short",
        "No such file: /data/tokenizer",
    ],
)
def test_ordinary_errors_are_left_alone(text, monkeypatch):
    monkeypatch.setenv("TOKENIZER_PATH", "/data/tokenizer")
    monkeypatch.setenv("PWD", "/data/tokenizer")
    monkeypatch.setenv("SOME_API_KEY", "token")
    assert mask_secrets(text) == text


def test_a_key_is_masked_in_what_a_reward_returns_or_logs():
    key = "sk-proj-" + "a1" * 20

    def logging(completions, log_extra):
        log_extra("error", [ValueError(f"https://ghp_{'b2' * 18}@example.com {key}")])
        return [1]

    assert reward_set(logging)(batch("a")).extras == {"error": ["https://***@example.com ***"]}
    for returned in ({"error": key}, [{"error": key}]):
        with pytest.raises(RewardError, match=r"returned \{'error': '\*\*\*'\}"):
            reward_set(lambda completions, returned=returned: returned)(batch("a"))


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "HF_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY"])
def test_a_rewards_error_is_masked_before_it_is_shortened(name, monkeypatch):
    monkeypatch.setenv(name, "hunter2/hunter2")

    def reward(completions):
        raise ValueError("hunter2%2Fhunter2 " + "x" * 272 + " hunter2/hunter2 " + "x" * 50)

    with pytest.raises(RewardError) as caught:
        reward_set(reward)(batch("a"))
    assert "hunter" not in str(caught.value) and "ValueError: *** x" in str(caught.value)
