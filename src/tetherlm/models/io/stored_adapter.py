"""A saved adapter: which base it needs, and loading it onto that base."""

import json
import re
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedModel

from tetherlm.errors import InputError
from tetherlm.models.io.quantising import import_bitsandbytes_offline
from tetherlm.models.io.repository import Repository, is_missing_folder

CONFIG = "adapter_config.json"
# Ours, beside peft's files: what the base was when the adapter was trained.
BASE_NOTE = "tetherlm-base.json"
WEIGHTS = "adapter_model.safetensors"
_VOCABULARY_TABLE = re.compile(r"(embed_tokens|embed_in|wte|embeddings|lm_head)(\.base_layer)?\.weight$")


class StoredAdapter:
    def __init__(self, repository: Repository, config_file: Path) -> None:
        self.repository, self._config_file = repository, config_file
        with repository.explained():
            config = json.loads(config_file.read_bytes())
            note = json.loads(path.read_bytes()) if (path := repository.file(BASE_NOTE)) else {}
            self._base_fingerprint: str | None = note.get("fingerprint")
            self.needs_four_bits, self.rank = bool(note.get("load_in_4bit")), int(config.get("r") or 0)
            base = config.get("base_model_name_or_path")
            self.scaling = {name: config.get(name) for name in ("lora_alpha", "use_rslora", "alpha_pattern")}
        self._fix = f"Set base_model_name_or_path in {config_file} to where that model is."
        if not base or is_missing_folder(base):
            problem = f"was made for {base!r}, but there is no such folder" if base else "names no base model"
            raise InputError(f"The adapter {repository.name!r} {problem}. {self._fix}")
        self.base = Repository(base, config.get("revision"))

    @property
    def vocab_size(self) -> int | None:
        """If it holds embeddings of its own, as an adapter with added tokens does."""
        return next((shape[0] for key, shape in self._shapes.items() if _VOCABULARY_TABLE.search(key)), None)

    @property
    def is_for_a_wrapper(self) -> bool:
        return any(".language_model." in key for key in self._shapes)

    def refuse_changed_base(self, fingerprint: Callable[[], str]) -> None:
        if self._base_fingerprint and self._base_fingerprint != fingerprint():
            raise InputError(
                f"The weights or config in {self.base.name!r} are not those that the adapter "
                f"{self.repository.name!r} was trained on. {self._fix} To use it on another base, delete its "
                f"{BASE_NOTE}."
            )

    def load_onto(self, base: PreTrainedModel) -> PreTrainedModel:
        import_bitsandbytes_offline()
        from peft import PeftModel

        if self.vocab_size not in (None, base.get_input_embeddings().num_embeddings):
            base.resize_token_embeddings(self.vocab_size, mean_resizing=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            try:
                return PeftModel.from_pretrained(
                    base, self.repository.name, is_trainable=True, torch_device="cpu"
                )
            except UserWarning:
                raise InputError(
                    f"The adapter {self.repository.name!r} lacks weights for layers of {self.base.name!r}, "
                    f"so it was made for another model. {self._fix}"
                ) from None

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        # Without this file, peft would unpickle another.
        if not (path := self.repository.file(WEIGHTS)):
            raise InputError(
                f"The adapter {self.repository.name!r} has no {WEIGHTS}. Save it again with a current peft."
            )
        with self.repository.explained(), safe_open(path, "pt") as weights:
            return {key: weights.get_slice(key).get_shape() for key in weights.keys()}  # noqa: SIM118
