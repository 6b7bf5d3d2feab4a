"""Special tokens in a completion's text. Dropping the tags of `[THINK]3[/THINK]7` would make it 37."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class SpecialTokens:
    """`tags` divide a completion into parts. `fillers`, such as the padding token, mean nothing in it."""

    tags: frozenset[str] = frozenset()
    fillers: frozenset[str] = frozenset()

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase", completion_ids: Iterable[Iterable[int]]) -> Self:
        """Finds those in these completions by decoding, since not every tokenizer lists them all."""
        fillers = {tokenizer.pad_token, tokenizer.bos_token, tokenizer.eos_token, tokenizer.unk_token}
        special = frozenset(
            text
            for token in set().union(*completion_ids)
            if not tokenizer.decode([token], skip_special_tokens=True)
            and (text := tokenizer.decode([token], skip_special_tokens=False)).strip()
        )
        return cls(special - fillers, special & fillers)

    def last_part(self, text: str) -> str:
        """Returns the last part between tags that is not blank."""
        parts = ["".join(_split(part, self.fillers)) for part in _split(text, self.tags)]
        return next((part for part in reversed(parts) if part.strip()), parts[-1])


def _split(text: str, tokens: frozenset[str]) -> list[str]:
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.split("|".join(map(re.escape, longest_first)), text) if tokens else [text]
