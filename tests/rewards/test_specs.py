import inspect
import json
import linecache
import os
import subprocess
import sys
import uuid
from functools import partial

import pytest

from tests.rewards.making import batch, reward_set
from tetherlm.errors import InputError
from tetherlm.rewards.fingerprint import code_of
from tetherlm.rewards.loading import load_object

SOURCE = """
from dataclasses import dataclass
from neighbouring_helper import SCALE

@dataclass
class Seen:
    calls: "int" = 0

seen = Seen()

def size(completions):
    seen.calls += 1
    return [SCALE * len(text) for text in completions]

def calls(completions):
    return [seen.calls] * len(completions)

if __name__ == "__main__":
    raise RuntimeError("run as a script")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text("\ufeff" + SOURCE, newline="\r\n")
    (tmp_path / "neighbouring_helper.py").write_text("SCALE = 2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    for name in ("my_rewards", "neighbouring_helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("source", ["my_rewards.py", "my_rewards"])
def test_functions_from_a_file_or_module_share_its_variables(source, folder):
    scores = reward_set(f"{source}:size", f"{source}:calls")(batch("a", "abc"))
    assert scores.by_function == {"size": [2, 6], "calls": [1, 1]}


def test_a_file_is_run_once_for_a_job_and_afresh_for_the_next(folder):
    files = {}
    tool = load_object("my_rewards.py:size", "tool", files)
    tool.value([])
    assert reward_set(f"{folder}/my_rewards.py:calls", files=files)(batch("a")).total == [1]
    assert reward_set("my_rewards.py:calls", files={})(batch("a")).total == [0]


def test_a_class_is_loaded_with_its_label_and_code(folder):
    loaded = load_object("my_rewards.py:Seen", "environment")
    assert (loaded.value().calls, loaded.name, loaded.label) == (0, "Seen", "my_rewards.py:Seen")
    assert (folder / "my_rewards.py").read_bytes() in loaded.code
    given = load_object(Grader, "environment")
    assert (given.value, given.label) == (Grader, "python:Grader")
    assert given.code != load_object(type("Grader", (), {}), "environment").code


@pytest.mark.parametrize("spec", ["add", "gone.py:add", "my_rewards.py", "my_rewards:add", "gone:add", 3])
def test_a_message_calls_the_object_what_it_is(spec, folder):
    with pytest.raises(InputError, match=f"^The tool {spec!r}") as caught:
        load_object(spec, "tool")
    assert "reward " not in str(caught.value)


def test_labels_and_fingerprints_are_those_that_stored_runs_hold(folder):
    made = reward_set("number", "my_rewards.py:size")
    assert made.labels == ["number", "my_rewards.py:size"]
    assert made.fingerprint == "c75fdc98a373b4d7c3b7257d1379f4e2e17b2809bb70bda8cc1c9ccd8531932b"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("numbr", "Did you mean number"),
        ("regex", "Did you mean regex:PATTERN"),
        ("regex:", "Did you mean regex:PATTERN"),
        ("regex:(a", "not a regular expression"),
        ("classifier:", "incomplete"),
        ("", "Unknown reward ''. Use number"),
        ("my_rewards.py", "names a file but no function"),
        ("gone.py:size", "cannot read 'gone.py'"),
        ("my_rewards.py:sise", "no function or class 'sise'.*size, calls"),
        ("my_rewards.py:seen", "no function or class 'seen'"),
        ("my_rewards.py:Seen", "is a class"),
        ("no.such_module:f", "no module 'no.such_module'"),
        (3, "neither a function nor a spec"),
        (lambda: 0, "by keyword"),
        (lambda completions, /, **kwargs: 0, "by keyword"),
    ],
)
def test_a_bad_spec_is_refused(spec, message, folder):
    with pytest.raises(InputError, match=message):
        reward_set(spec)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\ndef f(:", r"SyntaxError.*broken.py, line 2"),
        ("\nimport not_installed", r"No module named 'not_installed' \(.*broken.py, line 2\)"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_file_that_fails_to_load_is_named_with_its_line(source, message, folder):
    (folder / "broken.py").write_text(source)
    with pytest.raises(InputError, match=message):
        reward_set("broken.py:f")


class Grader:
    def __call__(self, completions):
        return [1] * len(completions)

    def strict(self, completions, least=0):
        return [least] * len(completions)


def test_names_are_unique_and_labels_are_json():
    rewards = ["regex:a", "regex:b", lambda completions: 0, Grader(), partial(Grader().strict, least=2)]
    made = reward_set(*rewards)
    assert made.names == ["regex", "regex_2", "lambda", "Grader", "strict"]
    labels = ["regex:a", "regex:b", "python:lambda", "python:Grader", "python:strict"]
    assert json.loads(json.dumps(made.labels)) == labels


def test_an_edited_file_is_run_and_changes_the_fingerprint(folder):
    before = reward_set("my_rewards.py:size").fingerprint
    assert reward_set("my_rewards.py:size").fingerprint == before
    (folder / "my_rewards.py").write_text(SOURCE.replace("SCALE * ", "SCALE + "))
    after = reward_set("my_rewards.py:size")
    assert after.fingerprint != before
    assert after(batch("abc")).total == [5]


SCRIPT = """
import functools

@functools.lru_cache
def cached(text):
    return 11

def helper(text):
    return 12 if text in {"a", "b", "c", "d"} else cached(text)

def logged(function):
    @functools.wraps(function)
    def wrapper(**kwargs):
        return function(**kwargs)
    return wrapper

@logged
def function(completions, scale=13, bonus=0):
    return [helper(text) * scale + 14 for text in completions]

class Grader:
    def __call__(self, completions):
        return [self.score()]
    def score(self):
        return 15

rewards = [functools.partial(function, bonus=16), Grader()]
rewards, max_steps = [*rewards, lambda completions: [17]], 99
"""


def script_fingerprint(source, filename="<string>"):
    names = {"__name__": "script"}
    exec(compile(source, filename, "exec"), names)
    return reward_set(*names["rewards"]).fingerprint


@pytest.fixture(params=["file", "notebook", "no source"])
def fingerprint(request, tmp_path, monkeypatch):
    def of(source):
        path = tmp_path / f"{uuid.uuid4()}.py"
        if request.param == "file":
            path.write_text(source)
        elif request.param == "notebook":  # This is how IPython keeps a cell.
            monkeypatch.setitem(linecache.cache, str(path), (0, None, source.splitlines(True), str(path)))
        return script_fingerprint(source, str(path))

    return of


@pytest.mark.parametrize("constant", ["11", "12", "13", "14", "15", "16", "17"])
def test_a_callables_fingerprint_follows_its_code(constant, fingerprint):
    assert fingerprint(SCRIPT.replace(constant, "0")) != fingerprint(SCRIPT)


def test_a_callables_fingerprint_ignores_the_rest_of_its_script(fingerprint):
    assert fingerprint("\n\n" + SCRIPT.replace("99", "200")) == fingerprint(SCRIPT)


def test_a_function_with_source_has_the_same_code_under_every_python():
    assert code_of(Grader.__call__) == repr([inspect.getsource(Grader.__call__), [None, []]]).encode()


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_another_process_agrees_and_needs_no_torch(hash_seed):
    code = f"exec({SCRIPT!r})\n" + (
        "import sys\nfrom tests.rewards.making import reward_set\n"
        "reward_set('number', 'classifier:some/model:GOOD')\n"
        "print(reward_set(*rewards).fingerprint, 'torch' in sys.modules)"
    )
    environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == [script_fingerprint(SCRIPT), "False"]
