"""The docs' examples run, and their flags and links exist."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.tiny import save_tiny
from tetherlm.cli.main import COMMANDS
from tetherlm.settings import flag

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python_blocks(page):
    return re.findall(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A tiny model stands in for the one that would be downloaded."""
    monkeypatch.chdir(tmp_path)
    model, names = save_tiny(tmp_path / "tiny", chat=True, max_position_embeddings=512), {}
    for block in python_blocks(page):
        exec(compile(block.replace(REAL_MODEL, model), page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    text = page.read_text()
    for command, rest in re.findall(r"\btetherlm (\w+) ([^\n`#|]*)", text.replace("\\\n", " ")):
        if used := set(re.findall(r"--[a-z0-9-]+", rest)):
            known = {*map(flag, COMMANDS[command].settings.model_fields), "--config", "--json", "--help"}
            assert used <= known
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_the_ngram_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["ngram_pipeline.py"])
    tuned = runpy.run_path(str(ROOT / "examples" / "ngram_pipeline.py"))["main"]()
    assert tuned.after["sampled"]["reward"] > tuned.before["sampled"]["reward"] + 0.3
