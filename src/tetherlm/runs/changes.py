"""Refusing to resume a run with settings or data that would change its result."""

from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tetherlm.errors import InputError
from tetherlm.runs.strict_json import as_stored
from tetherlm.text import shorten

_SHOWN_CHARACTERS = 100


def refuse_changes(folder: Path, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    changed = {name: new for name, new in as_stored(dict(identity)).items() if stored.get(name) != new}
    if not changed:
        return
    lines = [f"{folder} holds a run that cannot resume with these changes:"]
    lines += [f"  {_describe(name, stored.get(name), new)}" for name, new in changed.items()]
    lines.append("Undo them to resume, choose another --output-dir, or start again with --overwrite.")
    if "reward_fingerprint" in changed:
        lines.append("If the reward's code was only repaired, --allow-changed-reward accepts that change.")
    if "model_fingerprint" in changed:
        lines.append("A loaded model is trained in place: to resume, load the starting model again.")
    raise InputError("\n".join(lines))


def _describe(name: str, old: Any, new: Any) -> str:
    if name.endswith("_fingerprint"):
        return f"the content of {name.removesuffix('_fingerprint')} changed"
    before, after = ("not set" if value is None else repr(value) for value in (old, new))
    # Long values, such as templates, are shown around their first difference.
    differences = (index for index, (a, b) in enumerate(zip_longest(before, after)) if a != b)
    if max(len(before), len(after)) > _SHOWN_CHARACTERS:
        start = max(0, next(differences, 0) - _SHOWN_CHARACTERS // 2)
        before, after = ("..." * (start > 0) + shorten(t[start:], _SHOWN_CHARACTERS) for t in (before, after))
    return f"{name} was {before}, and is now {after}"
