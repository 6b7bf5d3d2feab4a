import re
import shlex

import pytest

from tetherlm.cli.flags import parse_flags
from tetherlm.cli.main import COMMANDS, main
from tetherlm.settings import flag


def listed(text):
    return re.findall(r"^  (--[\w-]+|[A-Z]+\b)", text, re.M)


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        ("grpo", "--model --prompts --reward --output-dir"),
        ("grpo --model m --output-dir o", "--prompts --reward"),
        ("grpo --environment-factory game.py:Game", "--model --output-dir"),
        ("eval --reference r", "--model --prompts"),
        ("sft", "--model --examples --output-dir"),
        ("pretrain", "--corpus --output-dir"),
        ("generate", "--model"),
        ("merge", "--model --output-dir"),
        ("ingest", "FILES --store"),
        ("inspect", "STORE"),
        ("report", "RUNS"),
    ],
)
def test_all_that_is_missing_is_named_at_once_with_an_example(arguments, missing, capsys):
    assert main(arguments.split()) == 2
    shown = capsys.readouterr().err
    assert listed(shown) == missing.split()
    assert f"Example:\n  tetherlm {arguments.split()[0]} " in shown


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses_and_each_flag_once(command, capsys):
    kind = COMMANDS[command].settings
    assert main([command, "--help"]) == 0
    _, example, *topics = capsys.readouterr().out.split("\n\n")
    assert parse_flags(kind, command, shlex.split(example)[3:], False)[0].model_fields_set
    assert topics[0].startswith("Required:")
    flags = [name.upper() if name == kind.positional else flag(name) for name in kind.model_fields]
    assert sorted(one for one in listed("\n".join(topics)) if one != "--json") == sorted([*flags, "--config"])


def test_help_is_grouped_by_topic(capsys):
    main(["grpo", "-h"])
    topics = {topic.partition(":")[0]: listed(topic) for topic in capsys.readouterr().out.split("\n\n")}
    assert topics["KL penalty"] == ["--beta", "--kl", "--target-kl", "--reference"]
    assert topics["Evaluation"] == ["--eval-steps", "--eval-prompts"]
    assert "--learning-rate" in topics["Training"]
