"""An ordinary agent on the `openai` client, which imports nothing of tetherlm. To train it:

    python examples/openai_agent.py --write-questions runs/questions
    tetherlm grpo --config examples/openai_agent.toml

And to run it on the result:

    tetherlm serve --model runs/openai-agent/model &
    python examples/openai_agent.py "Which city is parcel 417 in?"

The agent asks the model which record it needs, looks that up, and asks for the answer.
"""

import argparse
import json
import random
import re
from pathlib import Path

from openai import OpenAI

CITIES = ["Paris", "Rome", "Berlin", "Madrid", "Vienna", "Lisbon", "Oslo", "Dublin"]
WORDINGS = ["Where is parcel {}?", "Which city is parcel {} in?", "Has parcel {} arrived? Where?"]
RULES = "You track parcels. First reply with only the parcel's number. You then get its record."


def city_of(parcel):
    return random.Random(parcel).choice(CITIES)


def agent(prompt, base_url, api_key, model):
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": prompt}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:

        def reply():
            response = client.chat.completions.create(model=model, messages=messages, max_tokens=20)
            messages.append({"role": "assistant", "content": response.choices[0].message.content})
            return messages[-1]["content"]

        number = re.search(r"\d+", reply())
        record = f"It is in {city_of(int(number[0]))}." if number else "No such parcel."
        messages.append({"role": "user", "content": f"{record} Name the city."})
        return reply()


def names_the_city(agent_result, answer):
    """The reward: the right city, and no other."""
    named = [[city for city in CITIES if city in (text or "")] for text in agent_result]
    return [cities == [right] for cities, right in zip(named, answer, strict=True)]


def write_questions(folder):
    folder.mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    rows = [
        json.dumps({"prompt": chance.choice(WORDINGS).format(parcel), "answer": city_of(parcel)}) + "\n"
        for parcel in chance.sample(range(100, 1000), 216)
    ]
    (folder / "train.jsonl").write_text("".join(rows[16:]))
    (folder / "test.jsonl").write_text("".join(rows[:16]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default=WORDINGS[0].format(417))
    parser.add_argument("--base-url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--write-questions", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.write_questions:
        write_questions(options.write_questions)
    else:
        print(agent(options.question, options.base_url, api_key="none", model="tetherlm"))
