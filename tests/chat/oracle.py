"""Judges `ChatFormat` by the stock `apply_chat_template` and by marked words, with none of its own code."""

import json
import re
from itertools import groupby, takewhile

from tests.chat.templates import TOOLS, assistant, chat_for, example, result, tokenizer_for, user
from tetherlm.chat.messages import ChatPrompt
from tetherlm.errors import InputError

WORD = re.compile(r"W\d+w")


def stock(name, messages, tools=None, **options):
    """The template's text, in the first spelling of messages with which it shows the most. Else ""."""
    best = ""
    for as_parts, as_text, none in ((0, 0, None), (0, 1, None), (1, 0, None), (0, 0, [])):
        spelled = json.loads(json.dumps(messages))
        for message in spelled:
            if "reasoning_content" in message:  # Only later releases of transformers do this themselves.
                message["thinking"] = message["reasoning_content"]
            if as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        try:
            text = tokenizer_for(name).apply_chat_template(
                spelled, tools=tools or none, tokenize=False, **options
            )
        except Exception:
            continue
        if WORD.search(text):
            return text
        best = best or text
    return best


def words(value):
    return WORD.findall(json.dumps(value))


def squeezed(text):
    return "".join(text.split())


def shows_tools(name):
    return "sort" in stock(name, [user("W0w")], TOOLS)


def learned_turns(name, episodes):
    """Each run of learned tokens, with all the text before it."""
    decode, turns = tokenizer_for(name).decode, []
    for episode in episodes:
        seen = list(episode.prompt_ids)
        for is_learned, pairs in groupby(
            zip(episode.completion_ids, episode.mask, strict=True), lambda p: p[1]
        ):
            ids = [token for token, _ in pairs]
            turns += [(decode(seen), ids)] * is_learned
            seen += ids
    return turns


def judge_sft(name, messages):
    """Raises if anything wrong is learned. Else "right", or if refused, whether the template can show it."""
    has_calls = any("tool_calls" in message for message in messages)
    tools = TOOLS if has_calls and shows_tools(name) else None
    places = [at for at, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight", 1)]
    contexts = [stock(name, messages[:at], tools, add_generation_prompt=True) for at in places]
    wholes = [stock(name, messages[: at + 1], tools) for at in places]
    try:
        episodes = chat_for(name).episodes(example(messages, tools=tools))
    except InputError:
        news = [
            [one.get("tool_calls") if one["role"] == "assistant" else one for one in messages[start:at]]
            for start, at in zip([0, *places], places, strict=False)
        ]
        can_show = all(
            set(words(new)) <= set(words(context)) and set(words(messages[at])) <= set(words(whole))
            for at, new, context, whole in zip(places, news, contexts, wholes, strict=True)
        )
        return "refused" if can_show else "cannot be shown"
    tokenizer, turns = tokenizer_for(name), learned_turns(name, episodes)
    for at, context, whole, (seen, ids) in zip(places, contexts, wholes, turns, strict=True):
        text = tokenizer.decode(ids)
        assert sorted(words(text)) == sorted(words(messages[at]))
        assert ids[-1] in chat_for(name).end_ids and ids[-1] in tokenizer.added_tokens_decoder
        # `end_ids` are ChatFormat's own, so the template must confirm the text before the end token.
        last = words(text)[-1]
        written, ending = (squeezed(one.rpartition(last)[2]) for one in (whole, text))
        assert written.startswith(ending.removesuffix(tokenizer.decode(ids[-1])))
        assert seen == context or whole.startswith(seen + text)
        assert set(words(seen)) == set(words(context))
    return "right"


def judge_tools(name, *calls):
    """Plays the calls as the template writes them. Raises unless they are read and the results are shown."""
    tokenizer, chat = tokenizer_for(name), chat_for(name)
    chat.check_multi_turn(with_tools=True, with_replies=True)
    asking, turn = [user("W0w")], assistant("", *calls)
    results = [result(f"W{number + 1}w", call[0], number) for number, call in enumerate(calls)]
    context = stock(name, asking, TOOLS, add_generation_prompt=True)
    whole = stock(name, [*asking, turn], TOOLS)
    answered = stock(name, [*asking, turn, *results], TOOLS, add_generation_prompt=True)
    pairs = zip(*(re.findall(r"(?s)<[^<>]*>|.", text) for text in (context, whole)), strict=False)
    shared = sum(len(one) for one, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    # A model that has been made to think closes its thought. One that has no end token starts the next turn.
    text = "</think>" * (context.rstrip().endswith("<think>") and "</think>" not in whole[shared:])
    ids = tokenizer.encode(text + whole[shared:] + answered[len(whole) :] * answered.startswith(whole))
    ends = [at for at, token in enumerate(ids) if token in chat.end_ids and at]
    reply = chat.parse_reply(ids[: ends[0] + 1], tokenizer.encode(context), TOOLS)
    assert [
        (call["function"]["name"], call["function"]["arguments"]) for call in reply["tool_calls"]
    ] == list(calls)
    assert not reply["content"] and not reply.get("reasoning_content")
    given = [{"role": "tool", "name": one["name"], "content": one["content"]} for one in results]
    inserted = tokenizer.decode(chat.after_reply(ChatPrompt(asking, "", TOOLS), reply, given))
    assert words(inserted) == words(results) and answered.endswith(inserted)
    assert re.search(r"[>\]]$", answered.removesuffix(inserted))  # It follows the token that closed the turn.
