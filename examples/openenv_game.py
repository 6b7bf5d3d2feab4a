"""Trains on an OpenEnv server. Start examples/openenv_server.py, and then run:

    tetherlm grpo --model HuggingFaceTB/SmolLM2-135M-Instruct --output-dir runs/openenv \
        --environment-factory examples/openenv_game.py:RemoteGame --max-concurrent-episodes 8 \
        --prompts-per-step 2 --max-completion-length 64 --max-steps 2

For another server, set OPENENV_URL, and change "message" and "text" to its action's and observation's fields.
"""

import os

from openenv.core import GenericEnvClient

URL = os.environ.get("OPENENV_URL", "http://127.0.0.1:8765")


class RemoteGame:
    """Each episode has its own session on the server."""

    def __init__(self):
        self.client, self.reward = GenericEnvClient(base_url=URL), 0.0

    async def reset(self, seed):
        await self.client.connect()
        return (await self.client.reset(seed=seed)).observation["text"]

    async def user_reply(self, message):
        result = await self.client.step({"message": message})
        self.reward += result.reward or 0.0
        return None if result.done else result.observation["text"]

    def get_reward(self):
        return self.reward

    async def close(self):
        await self.client.close()
