"""Train and RL-tune language models on the machine you have."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tetherlm.errors import TetherError

if TYPE_CHECKING:
    from tetherlm.api import (
        distill,
        evaluate,
        generate,
        ingest,
        merge,
        open_corpus,
        pretrain,
        train_dpo,
        train_grpo,
        train_sft,
    )
    from tetherlm.ops.episode import Episode
    from tetherlm.trainer.trainer import Trainer

__version__ = "0.2.0"
__all__ = [
    "Episode",
    "TetherError",
    "Trainer",
    "distill",
    "evaluate",
    "generate",
    "ingest",
    "merge",
    "open_corpus",
    "pretrain",
    "train_dpo",
    "train_grpo",
    "train_sft",
]
_HOMES = {"Episode": "tetherlm.ops.episode", "Trainer": "tetherlm.trainer.trainer"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `import tetherlm` stays instant and never pulls in torch.
    if name == "kl":
        return import_module("tetherlm.kl")
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "tetherlm.api")), name)
    raise AttributeError(f"module 'tetherlm' has no attribute {name!r}")
