"""best/: the model with the best held-out figure so far."""

import json
from contextlib import suppress
from pathlib import Path

from tetherlm.models.io.loading import read_weights
from tetherlm.runs import strict_json
from tetherlm.trainer.trainer import Trainer
from tetherlm.training.job import Row

FOLDER = "best"
# The folder says for itself what it holds, since it may be newer than the last checkpoint.
_EVALUATION = "evaluation.json"


def stored_best(run: Path) -> Row | None:
    with suppress(OSError, ValueError):
        row = json.loads((run / FOLDER / _EVALUATION).read_bytes())
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
    return None


def store_evaluation(folder: Path, row: Row) -> None:
    (folder / _EVALUATION).write_bytes(strict_json.encode(row, indent=2))


def forget_evaluation(run: Path) -> None:
    (run / FOLDER / _EVALUATION).unlink()


def load_best(run: Path, trainer: Trainer, step: int) -> None:
    """Gives the trainer the weights in best/, which are those of `step`."""
    trust, causal_class = trainer.options.trust_remote_code, trainer.spec.causal_class
    weights = read_weights(run / FOLDER, trainer.model.unsharded, trust, causal_class)
    trainer.optimizer.load_weights(weights, step)


def is_better(row: Row, best: Row | None) -> bool:
    merit, to_beat = _merit(row), _merit(best or {})
    return merit is not None and (to_beat is None or merit > to_beat)


def _merit(row: Row) -> float | None:
    """The sampled reward; or with no reward, less KL; or less loss."""
    sampled = row.get("sampled") or {}
    if sampled.get("rewards"):
        return sampled["reward"]
    cost = row.get("held_out_loss", row.get("kl"))
    return None if cost is None else -cost
