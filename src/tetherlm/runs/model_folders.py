"""model/ and best/. Writing one again replaces our files in it, and keeps those that the user added."""

import hashlib
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from tetherlm import files

NAMES = ("model", "best")
_MODEL_CARD = "README.md"
_CHECKSUM = re.compile(r"\n<!-- tetherlm \w+ -->\n")
_WEIGHTS = re.compile(r"(model|adapter_model)(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def save(path: Path, write: Callable[[Path], object], card: str) -> None:
    """`card` takes the place of an earlier model card, unless the user has edited that."""

    def write_with_card(draft: Path) -> None:
        write(draft)
        earlier = path / _MODEL_CARD
        if earlier.is_file() and earlier.read_bytes() != _signed(read_card(path)):
            shutil.copyfile(earlier, draft / _MODEL_CARD)
        elif card:
            write_card(draft, card)

    files.write_folder(path, write_with_card, keep=_is_not_stale)


def write_card(folder: Path, card: str) -> None:
    (folder / _MODEL_CARD).write_bytes(_signed(card))


def read_card(folder: Path) -> str:
    """The folder's model card without its checksum, or nothing."""
    path = folder / _MODEL_CARD
    return _CHECKSUM.sub("", path.read_text("utf-8", "replace")) if path.is_file() else ""


def repair(run: Path) -> None:
    """Finish a save that was killed while the new folder took the old one's place."""
    for name in NAMES:
        files.finish_replacing(run / name, _is_not_stale)


def _signed(card: str) -> bytes:
    """The checksum tells a card that we wrote from one that has been edited since."""
    return f"{card}\n<!-- tetherlm {hashlib.sha256(card.encode()).hexdigest()[:16]} -->\n".encode()


def _is_not_stale(path: Path) -> bool:
    """Weights are cut into shards by size, and an earlier cut would be loaded in place of the new one."""
    weights = _WEIGHTS.fullmatch(path.name)
    saved = (_WEIGHTS.fullmatch(other.name) for other in path.parent.iterdir())
    return not (weights and any(other and other[1] == weights[1] for other in saved))
