"""The real endpoint and one episode's session, over a sampler that follows a script."""

import threading
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

from openai import OpenAI

from tests.tiny import byte_tokenizer
from tetherlm.chat.format import ChatFormat
from tetherlm.rollout.generation import Generation
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.server.app import serving
from tetherlm.server.completion import ServedModel
from tetherlm.server.sessions import EpisodeSession
from tetherlm.settings import ChatOptions

ADD = {
    "type": "function",
    "function": {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}},
}


@cache
def chat_format(template="qwen3"):
    tokenizer = byte_tokenizer(template)
    return ChatFormat(tokenizer, ChatOptions(), [tokenizer.eos_token_id])


def user(text):
    return {"role": "user", "content": text}


@contextmanager
def endpoint():
    """`script` starts an episode. Its nth request gets the nth reply, once `gate` is open."""
    chat, sessions = chat_format(), {}

    def script(*replies, budget=1000, context=4000):
        episode = SimpleNamespace(
            gate=threading.Event(), keys=[], client=client, create=client.chat.completions.create
        )
        episode.gate.set()

        def sample(prompt, key, params, future):
            generation = Generation(prompt, key, params)
            ids = [*chat.codec.encode([replies[len(episode.keys)]])[0], *chat.end_ids]
            episode.keys.append(key)

            def speak():
                episode.gate.wait()
                with one_sampler:
                    for token in ids:
                        generation.add_sampled(token, -1.0)
                    if future.set_running_or_notify_cancel():
                        future.set_result(generation)

            threading.Thread(target=speak, daemon=True).start()

        params, one_sampler = SamplingParams(budget, chat.end_ids), threading.Lock()
        episode.session = sessions["right"] = EpisodeSession(
            ServedModel(chat, context, 300, sample), params, 0
        )
        return episode

    with (
        serving("tiny", sessions.get, "127.0.0.1", 0) as url,
        OpenAI(base_url=url, api_key="right") as client,
    ):
        yield script
