"""Agents that have their own loop, for a tiny model with a chat template."""

import asyncio
import json
import random
from http.client import HTTPConnection
from urllib.parse import urlsplit


def ask(base_url, api_key, *texts, **options):
    """The reply to alternating turns. It is much quicker to set up than the `openai` client."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    url, headers = urlsplit(base_url), {"Authorization": f"Bearer {api_key}"}
    connection = HTTPConnection(url.netloc)
    connection.request(
        "POST", f"{url.path}/chat/completions", json.dumps({"messages": messages} | options), headers
    )
    reply = json.load(connection.getresponse())
    connection.close()
    if "error" in reply:
        raise ValueError(reply["error"]["message"])
    return reply["choices"][0]["message"]["content"]


def summarising(prompt, base_url, api_key):
    first = ask(base_url, api_key, prompt, max_tokens=6)
    second = ask(base_url, api_key, prompt, first, "so?", max_tokens=6)
    return ask(base_url, api_key, f"{first} {second}", max_tokens=6)


async def branching(prompt, base_url, api_key, seed):
    """It continues one reply twice, in any order, and then starts afresh."""

    async def later(*texts):
        await asyncio.sleep(random.SystemRandom().random() / 100)
        return await asyncio.to_thread(ask, base_url, api_key, *texts, max_tokens=6)

    first = await later(prompt)
    both = await asyncio.gather(later(prompt, first, "so?"), later(prompt, first, "why" * (seed % 5)))
    return await later(" ".join(both))


def result_length(agent_result):
    return [len(text) / 6 for text in agent_result]
