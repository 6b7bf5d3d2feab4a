"""CPU seconds to turn one long conversation into episodes: python -m benchmarks.chat

It uses SmolLM2's tokenizer under several of the chat templates that TRL installs. Qwen3's rewrites each
earlier turn, so every turn there is an episode of its own.
"""

import time
from importlib import resources

from transformers import AutoTokenizer

from tetherlm.chat.format import ChatFormat
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.settings import ChatOptions

SIZES = (100, 200, 400, 800)


def seconds(chat: ChatFormat, exchanges: int, limit: int | None) -> float:
    messages = []
    for number in range(exchanges):
        messages.append({"role": "user", "content": f"What is {number} plus 17? Reply with a sentence."})
        messages.append({"role": "assistant", "content": f"The sum of {number} and 17 is {number + 17}."})
    started = time.process_time()
    chat.episodes(Prompt(0, "The conversation", messages, {"answer": None}), limit)
    return time.process_time() - started


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(f"{'Exchanges':<32}" + "".join(f"{size:>8}" for size in SIZES))
    for name, limit in (("smollm2", None), ("qwen2_5", None), ("qwen3", None), ("qwen3", 2048)):
        tokenizer.chat_template = (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
        chat = ChatFormat(tokenizer, ChatOptions(), [tokenizer.eos_token_id])
        seconds(chat, 5, limit)
        label = f"{name}, skipped as too long" if limit else name
        print(f"{label:<32}" + "".join(f"{seconds(chat, size, limit):>8.2f}" for size in SIZES))


if __name__ == "__main__":
    main()
