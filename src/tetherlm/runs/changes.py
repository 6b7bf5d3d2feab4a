"""Refusing to resume a run with settings or data that would change its result."""

from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tetherlm.errors import InputError
from tetherlm.runs.strict_json import as_stored
from tetherlm.text import shorten

_SHOWN_CHARACTERS = 100


def changed_values(stored: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `identity` that differ. Names that start as one in `unchecked` does cannot be compared."""
    unchecked, given = tuple(stored.get("unchecked", ())), as_stored(dict(identity))
    return {
        name: new for name, new in given.items() if stored.get(name) != new and not name.startswith(unchecked)
    }


def refuse_changes(folder: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    changed = changed_values(stored, identity)
    if not changed:
        return
    lines = [f"{folder} holds a run that cannot resume with these changes:"]
    lines += [f"  {describe(name, stored.get(name), new)}" for name, new in changed.items()]
    lines.append("Undo them to resume, choose another --output-dir, or start again with --overwrite.")
    if "reward_fingerprint" in changed:
        lines.append("If the reward's code was only repaired, --allow-changed-reward accepts that change.")
    if "model_fingerprint" in changed:
        lines.append("A loaded model is trained in place: to resume, load the starting model again.")
    raise InputError("\n".join(lines))


def describe(name: str, old: Any, new: Any) -> str:
    if name.endswith("_fingerprint"):
        return f"the content of {name.removesuffix('_fingerprint')} changed"
    before, after = ("not set" if value is None else repr(value) for value in (old, new))
    # Long values, such as templates, are shown around their first difference.
    differences = (index for index, (a, b) in enumerate(zip_longest(before, after)) if a != b)
    if max(len(before), len(after)) > _SHOWN_CHARACTERS:
        start = max(0, next(differences, 0) - _SHOWN_CHARACTERS // 2)
        before, after = ("..." * (start > 0) + shorten(t[start:], _SHOWN_CHARACTERS) for t in (before, after))
    return f"{name} was {before}, and is now {after}"
