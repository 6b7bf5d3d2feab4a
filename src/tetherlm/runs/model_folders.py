"""model/ and best/. Writing one again replaces our files in it, and keeps those that the user added."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from tetherlm import files

NAMES = ("model", "best")
_MODEL_CARD = "README.md"
_WEIGHTS = re.compile(r"(model|adapter_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save(path: Path, write: Callable[[Path], object]) -> None:
    def write_with_earlier_card(draft: Path) -> None:
        write(draft)
        if (path / _MODEL_CARD).is_file():  # peft writes a blank card, which the user may have filled in.
            shutil.copyfile(path / _MODEL_CARD, draft / _MODEL_CARD)

    files.write_folder(path, write_with_earlier_card, keep=_is_not_stale)


def repair(run: Path) -> None:
    """Finish a save that was killed while the new folder took the old one's place."""
    for name in NAMES:
        files.finish_replacing(run / name, _is_not_stale)


def _is_not_stale(path: Path) -> bool:
    """Weights are cut into shards by size, and an earlier cut would be loaded in place of the new one."""
    weights = _WEIGHTS.fullmatch(path.name)
    saved = (_WEIGHTS.fullmatch(other.name) for other in path.parent.iterdir())
    return not (weights and any(other and other[1] == weights[1] for other in saved))
