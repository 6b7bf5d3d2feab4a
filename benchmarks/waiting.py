"""What slow resets and a slow judge add to a step, beside the same step with no delay.

    python -m benchmarks.waiting [overlap] [staleness] [--steps N]

The delays are sleeps, as a remote server's would be. The model is a small Llama with random weights.
"""

import argparse
import logging
import tempfile
import time
from statistics import median

import tetherlm
from benchmarks.kl import print_table
from tests.tiny import tiny_model, tiny_tokenizer

SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
# The first step finds out whether users' code may overlap, and the second still has its samples.
WARM_UP = 2


def time_steps(steps, **options):
    """The median seconds of a step of 128 episodes, and of its waiting."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        tetherlm.train_grpo(
            model=tiny_model(**SHAPE),
            tokenizer=tiny_tokenizer(),
            prompts=[f"what is {number}+1?" for number in range(16)],
            max_completion_length=32,
            # The very last step has no later rewards to wait for, so it is not timed.
            max_steps=WARM_UP + steps + 1,
            callback=rows.append,
            output_dir=folder,
            **options,
        )
    return [median(row[name] for row in rows[WARM_UP:-1]) for name in ("seconds", "waiting_seconds")]


def judge_taking(seconds):
    def judge(completions):
        time.sleep(seconds)
        return [sum(map(str.isdigit, text)) / 32 for text in completions]

    return judge


def overlap(steps):
    def step_with(delay):
        class Server:
            def reset(self):
                time.sleep(delay)

        return time_steps(
            steps, environment_factory=Server, reward=judge_taking(delay), reward_concurrency=128
        )

    (plain, _), (delayed, waiting) = step_with(0), step_with(1)
    case = "Resets and a plain judge of 1 s each, `reward_concurrency=128`"
    return [case, f"{plain:.2f}", f"{delayed:.2f}", f"{waiting:.2f}", f"{delayed - plain:+.2f} s"]


def staleness(steps):
    plain, _ = time_steps(steps, reward=judge_taking(0))
    delayed, waiting = time_steps(steps, reward=judge_taking(plain), max_staleness=1)
    case = "A judge as slow as the step's computing, `max_staleness=1`"
    return [case, f"{plain:.2f}", f"{delayed:.2f}", f"{waiting:.2f}", f"{delayed / plain:.2f}x"]


def main():
    cases = {"overlap": overlap, "staleness": staleness}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(cases)}; by default, both")
    parser.add_argument("--steps", type=int, default=5, help="the steps to time")
    options = parser.parse_args()
    if not set(options.cases) <= set(cases):
        parser.error(f"the cases are {', '.join(cases)}")
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    rows = [cases[name](options.steps) for name in options.cases or cases]
    print_table(["Delay", "Seconds a step without", "With", "Of which waiting", "Cost"], rows)


if __name__ == "__main__":
    main()
