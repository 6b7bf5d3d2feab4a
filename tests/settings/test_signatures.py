import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tetherlm
from tetherlm.cli.main import COMMANDS

SCRIPT = Path(__file__).with_name("users_script.py.txt")
# To be quick, mypy reads only the modules that the signatures come from.
MYPY_CONFIG = f"""
[mypy]
mypy_path = {Path(tetherlm.__file__).parents[1]}
cache_dir = /dev/null
follow_imports = skip
[mypy-tetherlm,tetherlm.api,tetherlm.settings.*,pydantic,pydantic.main,pydantic.fields,pydantic._internal._model_construction]
follow_imports = silent
"""


def test_mypy_rejects_a_users_mistakes_and_nothing_else(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    (tmp_path / "script.py").write_text(SCRIPT.read_text())
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    reported = re.findall(r"^script.py:(\d+): error: .*\[([a-z-]+)\]$", checked.stdout, re.M)
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    expected = [(str(number), line.partition("  # ")[2]) for number, line in lines if "  # " in line]
    assert reported == expected, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    ("function", "command", "positional", "python_only"),
    [
        (tetherlm.train_grpo, "grpo", [], {"tokenizer", "callback"}),
        (tetherlm.train_sft, "sft", [], {"tokenizer", "callback"}),
        (tetherlm.pretrain, "pretrain", [], {"callback"}),
        (tetherlm.evaluate, "eval", [], {"tokenizer"}),
        (tetherlm.generate, "generate", ["model", "prompt"], {"tokenizer"}),
        (tetherlm.merge, "merge", ["model", "output_dir"], set()),
        (tetherlm.ingest, "ingest", ["files", "store"], {"texts"}),
    ],
)
def test_help_shows_each_flag_as_a_keyword(function, command, positional, python_only):
    parameters, fields = inspect.signature(function).parameters, COMMANDS[command].settings.model_fields
    assert parameters.keys() == fields.keys() | python_only
    assert [name for name, one in parameters.items() if one.kind is not one.KEYWORD_ONLY] == positional
    assert re.findall(r"^    (\w+): \S", function.__doc__, re.M) == list(parameters)


def test_a_signature_has_defaults_and_the_types_that_are_accepted():
    shown = str(inspect.signature(tetherlm.train_grpo))
    assert "output_dir: str | os.PathLike[str]," in shown
    assert "beta: float = 0.05," in shown
    assert "memory: str | float | None = None," in shown
