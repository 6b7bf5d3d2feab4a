"""A corpus's vocabulary as a Hugging Face tokenizer, which is saved with the model."""

from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def from_vocabulary(vocabulary: list[str], terminator: str | None, word_pattern: str | None) -> Any:
    """For words if there is a pattern, else characters. Id 0 ends a document, and id 1 is unknown."""
    end = terminator or vocabulary[0]
    ids = {token: index for index, token in enumerate([end, *vocabulary[1:]])}
    backend = Tokenizer(models.WordLevel(ids, unk_token=vocabulary[1]))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(word_pattern or r"[\s\S]"), "removed", invert=True)
    if word_pattern is None:
        backend.decoder = decoders.Fuse()
    # The unknown token is not declared special, so that decoding shows it instead of dropping it.
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, pad_token=end, split_special_tokens=terminator is None
    )


def from_definition(definition: str, end_id: int) -> Any:
    """Another model's tokenizer, without the tokens that it would put around a text."""
    backend = Tokenizer.from_str(definition)
    backend.post_processor = None
    end = backend.id_to_token(end_id)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, pad_token=end)
