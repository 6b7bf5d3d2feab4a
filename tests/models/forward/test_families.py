from pathlib import Path

import pytest

from tests.models.families import NAMES, check_family

PAGE = Path(__file__).parents[3] / "docs" / "models.md"


@pytest.mark.parametrize("family", NAMES)
def test_a_family_is_right_and_takes_the_path_that_the_docs_say(family, tmp_path):
    route = check_family(family, tmp_path)
    assert f"| {NAMES[family]} | `{family}` | {'fast' if route.fast else 'plain'} |" in PAGE.read_text()
