"""`stop_strings`, as a test that the engine can apply to token ids."""

from collections.abc import Sequence

from tetherlm.chat.text_codec import TextCodec


class StopStrings:
    """True once a turn's text holds one. It is asked after every token, so it reads only the last few."""

    def __init__(self, strings: Sequence[str], codec: TextCodec) -> None:
        self._strings, self._codec = strings, codec
        self._tokens = max(len(string.encode()) for string in strings) + 1

    def __call__(self, turn: Sequence[int]) -> bool:
        text = self._codec.decode(turn[-self._tokens :], skip_special_tokens=False)
        return any(string in text for string in self._strings)
