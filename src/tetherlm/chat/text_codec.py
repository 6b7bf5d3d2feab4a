"""Text to ids and back, so that users' text stays text and a completion keeps its spaces."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from tetherlm.errors import InputError

# Two of Unicode's noncharacters, which are reserved for a program's own use. Put inside a special token's
# text, they keep the tokenizer from seeing it, and are then removed before anything else sees them.
_GUARD = "\ufdd0\ufdef"
# Tokenizing takes some hundred bytes a character, so no more than this many are given at once.
_CHARACTERS_AT_ONCE = 2**17
# Cutting a text in two changes its count of tokens by fewer than this.
_TOKENS_A_CUT = 16


class TextCodec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def special_texts(self) -> frozenset[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return frozenset(text for text in (*added, *self.tokenizer.all_special_tokens) if len(text) > 1)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """With no token put around them."""
        encoded = []
        for some in _in_batches(texts):
            if any(_GUARD in text for text in some):
                encoded += [one.ids for one in self._unguarding.encode_batch(some, add_special_tokens=False)]
            else:
                encoded += self.tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]
        return encoded

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether a very long text has over `limit` tokens, found from as little of it as that takes."""
        count = 0
        for start in range(0, len(text) if len(text) > _CHARACTERS_AT_ONCE else 0, _CHARACTERS_AT_ONCE):
            count += len(self.encode([text[start : start + _CHARACTERS_AT_ONCE]])[0]) - _TOKENS_A_CUT
            if count > limit:
                return True
        return False

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """`ids` as they read after other text. At a text's start, SentencePiece would drop a space."""
        before = self._word_to_follow
        text = self.tokenizer.decode([*before, *ids], skip_special_tokens=skip_special_tokens)
        return text.removeprefix(self.tokenizer.decode(before)) if before else text

    @cached_property
    def _word_to_follow(self) -> list[int]:
        ids = self.encode(["a a"])[0]
        has_space_marks = any(token.startswith("▁") for token in self.tokenizer.convert_ids_to_tokens(ids))
        return ids[-1:] if has_space_marks else []

    @cached_property
    def _unguarding(self) -> Tokenizer:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                "A message holds the text of a special token, which only a tokenizer with a tokenizer.json "
                "can keep as text. Remove that text."
            )
        definition = json.loads(self.tokenizer.backend_tokenizer.to_str())
        removal = {"type": "Replace", "pattern": {"String": _GUARD}, "content": ""}
        definition["normalizer"] = {
            "type": "Sequence",
            "normalizers": [removal, *filter(None, [definition["normalizer"]])],
        }
        for token in definition["added_tokens"]:
            token["normalized"] &= token["content"] not in self.special_texts
        return Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))


class Guard:
    """Makes these special tokens' texts plain text to `TextCodec.encode`."""

    def __init__(self, special_texts: Collection[str]) -> None:
        self._starts = re.compile(
            f"(?={'|'.join(map(re.escape, sorted(special_texts))) or '(?!)'}).", re.DOTALL
        )

    def __call__(self, value: Any) -> Any:
        """A copy of a message, with every string in it guarded."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{_GUARD}", value)
        if isinstance(value, dict):
            return {self(name): self(item) for name, item in value.items()}
        return list(map(self, value)) if isinstance(value, list) else value


def unguarded(text: str) -> str:
    return text.replace(_GUARD, "")


def _in_batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
