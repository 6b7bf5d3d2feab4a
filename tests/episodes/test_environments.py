import random
import sqlite3

import pytest

from tests.episodes.scripted import call, inserted_text, play
from tests.scenarios import record
from tests.tiny import byte_tokenizer
from tests.tuning import logged
from tetherlm.chat.text_codec import TextCodec
from tetherlm.cli.main import main
from tetherlm.errors import InputError, RewardError

QWEN = byte_tokenizer("qwen2_5")


class Drawing:
    def __init__(self):
        self.first = random.randrange(10**6)

    def reset(self, seed):
        return f"{self.first} {random.randrange(10**6)} {seed}"

    def get_reward(self):
        return 1.0


def test_a_group_shares_one_random_task_which_a_resumed_run_repeats(tmp_path):
    options = {"environment_factory": Drawing, "prompts": None, "reward": None, "prompts_per_step": 2}
    for name, steps in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        random.seed(name)
        play(tmp_path / name, ["a"], max_steps=steps, **options)
    whole, resumed = (
        [one["prompt"] for one in logged(tmp_path / name, "samples")] for name in ("whole", "resumed")
    )
    assert whole == resumed and whole[::2] == whole[1::2]
    assert len({number for prompt in whole for number in prompt.split()}) == 3 * 4


def test_rows_choose_their_environment_and_a_seed_column_wins(tmp_path):
    class Other:
        def reset(self, **row):
            return str(sorted(row))

    rows = [
        {"prompt": "", "environment": "drawing", "seed": 77},
        {"prompt": "", "environment": "other", "seed": 1},
    ]
    options = {"environment_factory": {"drawing": Drawing, "other": lambda: Other()}, "reward": None}
    play(tmp_path / "run", ["a"], prompts=rows, **options)
    seen = {one["row"]: (one["prompt"], one["reward"]) for one in logged(tmp_path / "run", "samples")}
    assert seen[0][0].endswith(" 77") and seen[0][1] == 1
    assert seen[1] == ("['prompt', 'seed']", None)
    with pytest.raises(InputError, match=r"list\[0\]: the column 'environment' is 'x'.*'drawing', 'other'"):
        play(tmp_path / "bad", ["a"], prompts=[{"prompt": "a", "environment": "x"}], **options)


@pytest.mark.parametrize("failing", ["reset", "user_reply", "get_reward"])
def test_a_failing_environment_stops_the_run_named_and_saved_and_each_is_closed_once(tmp_path, failing):
    made = []

    class Flaky:
        def __init__(self):
            made.append(self)
            self.closed = 0

        def _act(self, method, result=None):
            if method == failing and len(made) > 2:
                raise KeyError("lost")
            assert not self.closed
            return result

        def reset(self):
            return self._act("reset")

        def user_reply(self, message):
            return self._act("user_reply")

        def get_reward(self):
            return self._act("get_reward", 1.0)

        def close(self):
            self.closed += 1

    with pytest.raises(RewardError, match=r"Flaky.* raised KeyError.*list\[0\]") as stop:
        play(tmp_path, ["a"], environment_factory=Flaky, max_steps=2)
    assert "saved up to step 1" in stop.value.__notes__[0] and record(tmp_path)["checkpoint_step"] == 1
    assert len(made) > 2 and {one.closed for one in made} == {1}


def test_an_environments_calls_share_one_thread(tmp_path):
    class Database:
        def reset(self):
            self.connection = sqlite3.connect(":memory:")

        def query(self) -> int:
            """Asks."""
            return self.connection.execute("select 7").fetchone()[0]

    assert (
        play(tmp_path, [call("query", "{}"), "a"], environment_factory=Database)[0]["messages"][1]["content"]
        == "7"
    )


def test_memory_is_planned_again_for_a_prompt_that_reset_makes_longer(tmp_path):
    def saying(count):
        return type("Wordy", (), {"reset": lambda self: "x" * count})

    for count in (1, 1000):
        play(tmp_path / str(count), ["a"], environment_factory=saying(count), max_completion_length=4)
    assert (
        record(tmp_path / "1")["plan"]["split_above"]
        < 1000
        < record(tmp_path / "1000")["plan"]["split_above"]
    )
    with pytest.raises(InputError, match=r"with what the environment added.*do not fit"):
        play(tmp_path / "huge", ["a"], environment_factory=saying(5000))


def undocumented(a):
    return a


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": undocumented}, "'undocumented' cannot be described.*docstring"),
        ({"environment_factory": dict}, r"no reset\(\)"),
        (
            {"environment_factory": type("Needy", (), {"reset": lambda self, task: None})},
            "Needy.reset needs.*'task'",
        ),
        (
            {"environment_factory": type("Mute", (), {"reset": lambda self: None}), "reward": None},
            "--reward is required",
        ),
        ({"environment_factory": Drawing, "prompts": None, "max_steps": None}, "Set max_steps"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        play(tmp_path / "run", [], **options)
    assert not (tmp_path / "run").exists()


GAME = """
played = []

class Game:
    def reset(self):
        played.append(self)
        return "1"

def count(environments):
    return [float(one in played) for one in environments]
"""


def test_specs_from_one_file_share_it_and_a_change_is_refused_until_allowed(tiny_folder, tmp_path, capsys):
    game = tmp_path / "game.py"
    game.write_text(GAME)
    command = [
        "grpo",
        "--model",
        tiny_folder,
        "--output-dir",
        str(tmp_path / "run"),
        "--max-completion-length",
        "2",
    ]
    command += [
        "--environment-factory",
        f"{game}:Game",
        "--reward",
        f"{game}:count",
        "--prompts-per-step",
        "1",
    ]
    assert main([*command, "--max-steps", "1"]) == 0
    assert logged(tmp_path / "run")[0]["reward"] == 1
    game.write_text(GAME.replace('"1"', '"2"'))
    assert main([*command, "--max-steps", "2"]) == 2
    assert "content of tools changed" in capsys.readouterr().err
    assert main([*command, "--max-steps", "2", "--allow-changed-reward"]) == 0


def test_the_last_turn_is_heard_but_not_answered_and_half_a_character_is_escaped(tmp_path):
    class Game:
        def reset(self):
            self.heard = []

        def user_reply(self, message):
            self.heard.append(message)
            return "no\udc80"

        def get_reward(self):
            return float(self.heard == ["a", "b"])

    sample, _ = play(tmp_path, ["a", "b"], environment_factory=Game, max_tool_calling_iterations=1)
    assert [message["content"] for message in sample["messages"]] == ["a", "no\\udc80", "b"]
    assert sample["rewards"]["Game"] == 1 and sample["finished"]


def test_a_huge_reply_is_cut_off_without_being_tokenized_whole(tmp_path, monkeypatch):
    lengths, encode = [], TextCodec.encode
    monkeypatch.setattr(
        TextCodec,
        "encode",
        lambda self, texts, *rest: lengths.extend(map(len, texts)) or encode(self, texts, *rest),
    )
    wordy = type("Wordy", (), {"reset": lambda _: None, "user_reply": lambda *_: "ab " * 10**6})
    sample, _ = play(tmp_path, ["a"], environment_factory=wordy)
    assert not sample["finished"] and max(lengths) < 10**6


def test_the_system_message_decides_how_later_turns_open(tmp_path):
    tokenizer = byte_tokenizer("qwen2_5")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:"
        "{{ 'brief:' if messages[0].content == '/no_think' }}{% endif %}"
    )
    talker = type("Talker", (), {"reset": lambda _: None, "user_reply": lambda *_: "on"})
    options = {"environment_factory": talker, "max_tool_calling_iterations": 1, "system_prompt": "/no_think"}
    sample, _ = play(tmp_path, ["a", "b"], tokenizer, **options)
    assert inserted_text(sample, tokenizer) == "user:on<|im_end|>assistant:brief:"
