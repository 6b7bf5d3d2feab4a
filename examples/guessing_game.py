"""A game of several turns, for any chat model: python examples/guessing_game.py

The environment answers each of the model's messages as the user would. It needs no tools.
"""

import random
import re

import tetherlm

GUESSES = 3
RULES = f"I am thinking of a number from 1 to 7. You have {GUESSES} guesses. Reply with one number."


class GuessingGame:
    def reset(self, seed):
        """All episodes of a group get the same seed, and so play for the same number."""
        self.secret, self.guesses = random.Random(seed).randint(1, 7), []
        return RULES

    def user_reply(self, message):
        """Text is the user's next turn, and None ends the game."""
        numbers = re.findall(r"\b[1-7]\b", message)
        self.guesses.append(int(numbers[0]) if len(numbers) == 1 else None)
        if self.guesses[-1] == self.secret or len(self.guesses) == GUESSES:
            return None
        if self.guesses[-1] is None:
            return "One number, please."
        return "Higher." if self.guesses[-1] < self.secret else "Lower."

    def get_reward(self):
        """1 for a win, and a little for each different guess, so that there is something to learn from."""
        return 1.0 if self.secret in self.guesses else len(set(self.guesses) - {None}) / 10


def main():
    game = {"environment_factory": GuessingGame, "max_completion_length": 64}
    result = tetherlm.train_grpo(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        eval_prompts=[{"prompt": ""}] * 12,
        output_dir="runs/guessing-game",
        max_steps=16,
        prompts_per_step=2,
        learning_rate=2e-5,
        beta=0.01,
        **game,
    )
    before, after = (evaluation["sampled"]["reward"] for evaluation in (result.before, result.after))
    print(f"Reward: {before:.2f} before, {after:.2f} after")
    for message in result.after["examples"][0]["messages"]:
        print(f"  {message['role']}: {message['content']!r}")


if __name__ == "__main__":
    main()
