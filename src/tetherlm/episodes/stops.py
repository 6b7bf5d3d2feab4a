"""`stop_strings`, as a test that the engine can apply to token ids."""

from collections.abc import Sequence

from tetherlm.models.tokenizing import Tokenizing


class StopStrings:
    """True once a turn's text holds one. It is asked after every token, so it reads only the last few."""

    def __init__(self, strings: Sequence[str], tokenizing: Tokenizing) -> None:
        self._strings, self._tokenizing = strings, tokenizing
        self._tokens = max(len(string.encode()) for string in strings) + 1

    def __call__(self, turn: Sequence[int]) -> bool:
        text = self._tokenizing.decode(turn[-self._tokens :], skip_special_tokens=False)
        return any(string in text for string in self._strings)
