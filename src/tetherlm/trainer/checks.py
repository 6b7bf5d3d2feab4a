"""Checks of what a user's loop passes to a trainer. Each raises before anything has changed."""

import math
from collections.abc import Iterable, Mapping
from typing import SupportsFloat

from tetherlm.chat.format import ChatFormat
from tetherlm.chat.messages import ChatPrompt
from tetherlm.errors import InputError
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.episode import Episode, token_ids
from tetherlm.ops.tree import Ids
from tetherlm.readers.records import json_value
from tetherlm.text import excerpt


def check_number(name: str, value: float, least: float = 0) -> None:
    if not (isinstance(value, SupportsFloat) and least <= float(value) < math.inf):
        raise InputError(f"{name} is {excerpt(value)}. Give a finite number, of at least {least}.")


def checked_groups(groups: Iterable[Iterable[Episode]], source: ModelSource) -> list[list[Episode]]:
    """As lists, if the model of `source` can score them."""
    checked = []
    for index, group in enumerate(_items(groups, "groups", "a list of groups, each a list of episodes")):
        episodes = _items(group, f"groups[{index}]", "a list of episodes: for one episode, [episode]")
        if not episodes:
            raise InputError(f"groups[{index}] is empty. Give it an episode, or leave it out.")
        for place, episode in enumerate(episodes):
            subject = f"groups[{index}][{place}]"
            if not isinstance(episode, Episode):
                raise InputError(f"{subject} is {excerpt(episode)}. Give a tetherlm.Episode.")
            if not episode.sampled_count:
                raise InputError(f"{subject} has no token in its mask. Mark at least one, or leave it out.")
            _check_ids(subject, episode.prompt_ids, episode.completion_ids, source)
        checked.append(episodes)
    check_lengths(checked, source)
    return checked


def check_lengths(groups: list[list[Episode]], source: ModelSource) -> None:
    for index, group in enumerate(groups):
        for place, episode in enumerate(group):
            # The last marked token is only predicted, so it takes no position.
            if source.limit and episode.branch.length > source.limit:
                raise InputError(
                    f"groups[{index}][{place}] has {episode.branch.length + 1:,} tokens, and {source.name} "
                    f"takes {source.limit:,}. Shorten it, or leave it out."
                )


def encoded_prompts(
    prompts: Iterable[object], chat: ChatFormat, source: ModelSource, new_tokens: int
) -> list[Ids]:
    """The ids of each text, list of messages or sequence of ids, if `new_tokens` more fit after them."""
    encoded = []
    for index, prompt in enumerate(_items(prompts, "prompts", "a list of prompts: for one prompt, [prompt]")):
        subject = f"prompts[{index}]"
        if not isinstance(prompt, str):
            prompt = _items(prompt, subject, "text, a list of messages, or token ids")
        if isinstance(prompt, str) or (prompt and all(isinstance(one, dict) for one in prompt)):
            ids = tuple(chat.encode([ChatPrompt(json_value(prompt, subject), subject)])[0])
        else:
            ids = token_ids(prompt, f"The ids in {subject}")
        _check_ids(subject, ids, (), source)
        if source.limit and len(ids) + new_tokens > source.limit:
            raise InputError(
                f"{subject} has {len(ids):,} tokens, and with a completion of {new_tokens:,} does not fit "
                f"in the model's {source.limit:,}. Shorten it, or lower max_completion_length."
            )
        encoded.append(ids)
    return encoded


def _check_ids(subject: str, prompt: Ids, completion: Ids, source: ModelSource) -> None:
    if not prompt:
        raise InputError(
            f"{subject} has an empty prompt. Start it with a token, such as the tokenizer's BOS."
        )
    for token in (min(prompt + completion), max(prompt + completion)):
        if not 0 <= token < source.vocab_size:
            raise InputError(
                f"{subject} has the token id {token}, outside the model's vocabulary of "
                f"{source.vocab_size:,}. Use the model's own tokenizer, and no padding."
            )


def _items(values: object, name: str, wanted: str) -> list:
    # Iterating over a data frame gives its columns' names.
    if (
        not isinstance(values, Iterable)
        or isinstance(values, str | bytes | Mapping)
        or hasattr(values, "columns")
    ):
        raise InputError(f"{name} is {excerpt(values)}. Give {wanted}.")
    return values.tolist() if hasattr(values, "tolist") else list(values)
