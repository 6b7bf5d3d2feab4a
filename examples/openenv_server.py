"""A small OpenEnv server for openenv_game.py: pip install openenv, then python examples/openenv_server.py"""

import random
import re

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

GUESSES = 3
RULES = f"I am thinking of a number from 1 to 7. You have {GUESSES} guesses. Reply with one number."


class Guess(Action):
    message: str


class Hint(Observation):
    text: str


class GuessingGame(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.secret, self.steps = random.Random(seed).randint(1, 7), 0
        return Hint(text=RULES)

    def step(self, action, timeout_s=None, **kwargs):
        self.steps += 1
        is_last = self.steps == GUESSES
        numbers = [int(number) for number in re.findall(r"\b[1-7]\b", action.message)]
        if len(numbers) != 1:
            return Hint(text="One number, please.", reward=-0.1, done=is_last)
        if numbers[0] == self.secret:
            return Hint(text="Right.", reward=1.0, done=True)
        return Hint(text="Higher." if numbers[0] < self.secret else "Lower.", reward=0.0, done=is_last)

    @property
    def state(self):
        return State(step_count=self.steps)


if __name__ == "__main__":
    app = create_fastapi_app(GuessingGame, Guess, Hint, max_concurrent_envs=16)
    uvicorn.run(app, host="127.0.0.1", port=8765, log_level="warning")
