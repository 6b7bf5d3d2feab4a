import io
import sys

import pytest

from tetherlm.text import excerpt, first_line, listed, shorten, show, size_text


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (1023, "1,023 B"), (1536, "1.5 KiB"), (800 * 2**20, "800 MiB"), (2**50, "1,024 TiB")],
)
def test_sizes_take_the_largest_unit_that_fits(count, text):
    assert size_text(count) == text


def test_text_is_shortened_only_where_that_makes_it_shorter():
    assert shorten("abcdefg", 4) == "abcdefg"
    assert shorten("abcdefgh", 4) == "abcd..."
    assert shorten("ab" + "x" * 2000 + "cd", 2, tail=2) == "ab\n[… 2,000 characters left out …]\ncd"


def test_any_value_can_be_quoted_in_one_short_line():
    assert excerpt("\x1b[2J and more", 4) == r"'\x1b[2J...'"
    assert excerpt(list(range(100)), 8) == "[0, 1, 2..."
    assert excerpt(10**5000) == "a value of type int"
    assert listed(["a", "b", "c"], 2) == "'a', 'b' and 1 more"
    assert first_line(ValueError("\nIt broke.\nDetails")) == "It broke"


def test_an_ascii_terminal_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    show("café")
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\n"
