"""A Hugging Face tokenizer, run on documents of any length in bounded memory."""

import json
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from tetherlm.corpus.documents import Pieces
from tetherlm.corpus.tokenizers import CorpusTokenizer
from tetherlm.errors import InputError
from tetherlm.files import expand_home

PIECE_CHARACTERS = 1 << 14
_OVERLAP = 256
_CUTS_TO_TRY = 32
_PROBE = "The  quick fox's 12345.67 JUMPS,\n\n\tnaïve Ｅ\u0301 ﬁn 猫である 🙂 "


class ModelTokenizer(CorpusTokenizer):
    kind = "model"

    def __init__(self, definition: str, end_id: int) -> None:
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self.end_id = end_id

    @classmethod
    def load(cls, source: Any) -> "ModelTokenizer":
        """From a model's name or folder, or from a loaded transformers tokenizer."""
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            definition = _read_file(name, "tokenizer.json")
            if definition is None:
                raise InputError(
                    f"tokenizer {name!r} is not char, word, or a model with a tokenizer.json that can be "
                    "reached. Check the name, or pass a folder written by the tokenizer's save_pretrained."
                )
            try:
                tokenizer = cls(definition, 0)
                end_id = _find_end_id(name, tokenizer._backend)
            except Exception as error:  # The tokenizers library raises nothing narrower.
                raise InputError(f"the tokenizer files of {name} cannot be read: {error}") from None
        elif hasattr(source, "backend_tokenizer"):
            name, tokenizer = source.name_or_path, cls(source.backend_tokenizer.to_str(), 0)
            end_id = source.sep_token_id if source.eos_token_id is None else source.eos_token_id
        else:
            raise InputError(
                f"tokenizer is a {type(source).__name__}. Pass char, word, a model's name or folder, or a "
                "transformers tokenizer that is backed by the tokenizers library."
            )
        if end_id is None:
            raise InputError(f"tokenizer {name!r} has no token to end documents with. Set its eos_token.")
        tokenizer.end_id = end_id
        return tokenizer

    @cached_property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        tokens = {token: text for text, token in self._backend.get_vocab().items()}
        return [tokens.get(token, "") for token in range(max(tokens) + 1)]

    @cached_property
    def unknown_id(self) -> int | None:  # type: ignore[override]
        if isinstance(self._backend.model, tokenizers.models.Unigram):
            return json.loads(self.to_json())["model"]["unk_id"]
        text = self._backend.model.unk_token
        token = self._backend.token_to_id(text) if text else None
        return None if token == self.end_id else token

    def to_json(self) -> str:
        return self._backend.to_str()

    def same_as(self, other: "ModelTokenizer") -> bool:
        """By behaviour, since transformers rewrites a definition as it loads it. Added tokens may follow."""
        shared = min(len(self.vocabulary), len(other.vocabulary))
        probe = _PROBE + self.decode(list(range(0, shared, max(1, shared // 2000))))
        return (
            self.vocabulary == other.vocabulary[: len(self.vocabulary)]
            and self.end_id == other.end_id
            and self.encode(probe) == other.encode(probe)
        )

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def stream(self, batches: Iterable[Pieces]) -> Iterator[np.ndarray]:
        before = carried = ""
        for pieces in batches:
            jobs = []  # (the text just before, the text, whether its document ends)
            for index, piece in enumerate(pieces):
                carried += piece
                while len(carried) > PIECE_CHARACTERS + _OVERLAP:
                    cut = self._find_cut(carried)
                    jobs.append((before, carried[:cut], False))
                    before, carried = carried[cut - _OVERLAP : cut], carried[cut:]
                if index < len(pieces) - 1:
                    jobs.append((before, carried, True))
                    before = carried = ""
            for first in range(0, len(jobs), 1024):
                yield self._encode_jobs(jobs[first : first + 1024])

    def _find_cut(self, text: str) -> int:
        """A place where what follows does not change the tokens before. It depends on the text alone."""
        places = range(PIECE_CHARACTERS, PIECE_CHARACTERS // 2, -1)
        word_ends = (place for place in places if text[place].isspace() and text[place - 1].isalnum())
        other_ends = (place for place in places if not text[place].isalnum() and text[place - 1].isalpha())
        for cut in chain(*(islice(kind, _CUTS_TO_TRY) for kind in (word_ends, other_ends, places))):
            left = self.encode(text[cut - _OVERLAP : cut])
            if self.encode(text[cut - _OVERLAP : cut + _OVERLAP])[: len(left)] == left:
                return cut
        return PIECE_CHARACTERS

    def _encode_jobs(self, jobs: list[tuple[str, str, bool]]) -> np.ndarray:
        # Text is encoded after what came before it, or many tokenizers would mark it as a fresh start.
        texts = [before + text for before, text, _ in jobs]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ids = []
        for (before, text, ends), encoding in zip(jobs, encodings, strict=True):
            whole, known = encoding.ids, self.encode(before) if before else []
            ids += whole[len(known) :] if whole[: len(known)] == known else self.encode(text)
            if ends:
                ids.append(self.end_id)
        return np.array(ids, np.uint32)


def _read_file(model: str, name: str) -> str | None:
    try:
        folder = expand_home(model)
        if folder.is_dir():
            return (folder / name).read_text("utf-8")
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, name)).read_text("utf-8")
    except (OSError, ValueError):
        return None


def _find_end_id(model: str, backend: tokenizers.Tokenizer) -> int | None:
    """Where transformers would find it; GPT-2 keeps it in the model's config alone."""
    for key in "eos_token", "sep_token":
        for name in "tokenizer_config.json", "special_tokens_map.json":
            if token := json.loads(_read_file(model, name) or "{}").get(key):
                return backend.token_to_id(token["content"] if isinstance(token, dict) else token)
    end_id = json.loads(_read_file(model, "config.json") or "{}").get("eos_token_id")
    if end_id is None:
        return backend.token_to_id("[SEP]")
    return end_id[0] if isinstance(end_id, list) else end_id
