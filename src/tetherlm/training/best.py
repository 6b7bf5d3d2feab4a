"""best/: the model with the best held-out figure so far."""

import json
from contextlib import suppress
from pathlib import Path

from tetherlm.runs import strict_json
from tetherlm.training.job import Row

FOLDER = "best"
# The folder says for itself what it holds, since it may be newer than the last checkpoint.
_EVALUATION = "evaluation.json"


def stored_best(run: Path) -> Row | None:
    with suppress(OSError, ValueError):
        row = json.loads((run / FOLDER / _EVALUATION).read_bytes())
        return row if isinstance(row, dict) else None
    return None


def store_evaluation(folder: Path, row: Row) -> None:
    (folder / _EVALUATION).write_bytes(strict_json.encode(row, indent=2))


def is_better(row: Row, best: Row | None) -> bool:
    """A figure from other held-out data says nothing, so the first on the new data replaces it."""
    merit, to_beat = _merit(row), _merit(best or {})
    if merit is None or to_beat is None or best is None:
        return merit is not None
    return row.get("prompts_fingerprint") != best.get("prompts_fingerprint") or merit > to_beat


def _merit(row: Row) -> float | None:
    """The sampled reward; or with no reward, less KL; or less loss."""
    sampled = row.get("sampled") or {}
    if sampled.get("rewards"):
        return sampled["reward"]
    cost = row.get("held_out_loss", row.get("kl"))
    return None if cost is None else -cost
