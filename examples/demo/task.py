"""The demo's task: which of three things is of the kind asked for? Run this file to write the prompts."""

import json
import random
import re
import sys
from pathlib import Path

KINDS = {
    "an animal": "dog cat horse lion sheep rabbit whale eagle frog goat tiger monkey wolf camel",
    "a fruit": "apple pear mango cherry grape lemon peach plum banana melon apricot",
    "a tool": "hammer saw drill wrench axe pliers shovel chisel screwdriver",
    "a vehicle": "car bus truck train van scooter bicycle tractor taxi",
    "a drink": "tea milk juice water wine soda coffee beer lemonade",
}
THINGS = set(" ".join(KINDS.values()).lower().split())
# The last few words of each kind appear only in the held-out prompts.
UNSEEN_WORDS = 3


def names_the_right_one(completions, answer):
    """1 if the reply names the right thing and no other. Its wording and its length do not count."""
    named = [THINGS & set(re.findall(r"\w+", reply[0]["content"].lower())) for reply in completions]
    return [float(things == {right.lower()}) for things, right in zip(named, answer, strict=True)]


def question(chance, words):
    kinds = chance.sample(list(KINDS), 3)
    things = [chance.choice(KINDS[kind].split()[words]) for kind in kinds]
    first, second, third = chance.sample(things, 3)
    asking = {"role": "user", "content": f"Which is {kinds[0]}: {first}, {second} or {third}?"}
    # The reply is begun for the model, so that it must choose at once, before tuning as well as after.
    return {"prompt": [asking, {"role": "assistant", "content": "It is the"}], "answer": things[0]}


def write_prompts(folder):
    chance = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for name, count, words in (
        ("train", 200, slice(-UNSEEN_WORDS)),
        ("held_out", 24, slice(-UNSEEN_WORDS, None)),
    ):
        (folder / f"{name}.jsonl").write_text(
            "".join(json.dumps(question(chance, words)) + "\n" for _ in range(count))
        )


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]))
