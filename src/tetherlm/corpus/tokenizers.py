"""Characters and words as tokens. Their vocabularies are learned from the text and only ever grow."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import repeat
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from tetherlm.corpus.documents import Pieces
from tetherlm.corpus.word_counts import WordCounts

END, UNKNOWN = "<end>", "<unk>"
# Also valid in Oniguruma, for Hugging Face tokenizers.
WORD_PATTERN = r"[\p{L}\p{M}\p{N}]+(?:['’][\p{L}\p{M}\p{N}]+)*|[^\p{Z}\p{Cc}\p{Cf}]"
LONGEST_WORD = 1000  # A longer one is a single unknown word.


class CorpusTokenizer(ABC):
    kind: str
    vocabulary: list[str]
    end_id: int = 0
    unknown_id: int | None = 1

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def stream(self, batches: Iterable[Pieces]) -> Iterator[np.ndarray]:
        """Ids with an end token after each document, wherever the batches happen to be cut."""

    def to_json(self) -> str:
        return json.dumps(self.vocabulary)


class CharTokenizer(CorpusTokenizer):
    """Ids follow the order in which characters first appear."""

    kind = "char"

    def __init__(self, vocabulary: Iterable[str] = (END, UNKNOWN)) -> None:
        self.vocabulary = list(vocabulary)
        self._ids = np.zeros(sys.maxunicode + 1, np.uint32)  # 0 marks a character not yet seen.
        self._ids[[ord(character) for character in self.vocabulary[2:]]] = range(2, len(self.vocabulary))

    def encode(self, text: str) -> list[int]:
        return np.maximum(self._ids.take(_code_points(text)), 1).tolist()

    def decode(self, ids: list[int]) -> str:
        return "".join([self.vocabulary[token] for token in ids])

    def stream(self, batches: Iterable[Pieces]) -> Iterator[np.ndarray]:
        for pieces in batches:
            points = _code_points("".join(pieces))
            ids = self._ids.take(points)
            if len(ids) and not ids.min():
                for point in dict.fromkeys(points[ids == 0].tolist()):
                    self._ids[point] = len(self.vocabulary)
                    self.vocabulary.append(chr(point))
                ids = self._ids.take(points)
            if len(pieces) > 1:
                ids = np.insert(ids, np.cumsum(list(map(len, pieces[:-1]))), self.end_id)
            yield ids


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


@cache
def _word_regex() -> Any:
    import regex

    return regex.compile(WORD_PATTERN)


class WordTokenizer(CorpusTokenizer):
    """Keeps the `limit` most frequent words, the most frequent first."""

    kind = "word"

    def __init__(self, vocabulary: Iterable[str] = (END, UNKNOWN), limit: int = 0) -> None:
        self.vocabulary, self.limit = list(vocabulary), limit
        self._ids = {word: token for token, word in enumerate(self.vocabulary)}

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(word, 1) for word in _word_regex().findall(text)]

    def decode(self, ids: list[int]) -> str:
        return " ".join([self.vocabulary[token] for token in ids])

    def stream(self, batches: Iterable[Pieces]) -> Iterator[np.ndarray]:
        # Ids are known only once all is counted, and standard input cannot be read twice.
        with TemporaryFile() as spool, WordCounts() as counts:
            for words in _split_words(batches):
                counts.update(words)
                spool.write(" ".join(words).encode() + b"\n")
            room = max(0, self.limit + 2 - len(self.vocabulary))
            for word in counts.most_frequent(room, excluding=self._ids):
                self._ids[word] = len(self.vocabulary)
                self.vocabulary.append(word)
            spool.seek(0)
            for line in spool:
                words = line.decode().split()
                yield np.fromiter(map(self._ids.get, words, repeat(1)), np.uint32, len(words))


def _split_words(batches: Iterable[Pieces]) -> Iterator[list[str]]:
    find_words = _word_regex().findall
    carried = ""
    for pieces in batches:
        *closed, last = carried + pieces[0], *pieces[1:]
        words = []
        for piece in closed:
            words += find_words(piece)
            words.append(END)
        # The next batch may carry on the last word, or join it to the one before by an apostrophe.
        tail, carried = find_words(last), ""
        for _ in range(2):
            if tail and last.endswith(tail[-1]):
                word = tail.pop()
                last = last.removesuffix(word)
                carried = (word if len(word) <= LONGEST_WORD else "x" * (LONGEST_WORD + 1)) + carried
        words += tail
        if max(map(len, words), default=0) > LONGEST_WORD:
            words = [word if len(word) <= LONGEST_WORD else UNKNOWN for word in words]
        yield words
