"""Small runs that between them use every kind of state, and comparing what two runs wrote."""

import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tetherlm
import tetherlm.ngram
from tests.episodes.own_agents import result_length, summarising
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.tuning import PROMPTS, digit_share, logged, saved_weights, tune

STEPS = 8
TEXT = "the cat sat on the mat. 1+2 is 3.\nwhy not? " * 3
EXAMPLES = [row | {"answer": row["prompt"][::-1]} for row in PROMPTS]
PAIRS = [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": "no"} for row in EXAMPLES]


def noisy(completions):
    return [share + random.random() / 10 for share in digit_share(completions)]


class Game:
    def reset(self, seed):
        self.secret, self.peeks = seed % 10, 0
        return str(seed % 7)

    def peek(self) -> int:
        """Looks."""
        self.peeks += 1
        return self.secret

    def user_reply(self, message):
        return None if "a" in message else "no"

    def get_reward(self):
        return self.peeks / 3


def save_agent(folder):
    """A random model that ends its turns often, and calls a tool with any small digit."""
    tiny_model(num_hidden_layers=1, eos_token_id=[0, 1, 2, 3]).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
        "{% for m in messages %}:{{ m.content }}{{ eos_token }}{% endfor %}:"
    )
    call = {"type": "function", "function": {"name": "peek", "arguments": {}}}
    calls = {
        "open_pattern": "[0-2]",
        "close_pattern": "[^<]",
        "repeats": True,
        "content": "text",
        "transform": call,
    }
    fields = {"tool_calls": calls, "content": {"content": "text"}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": ":", "fields": fields}
    tokenizer.save_pretrained(folder)


_AGENT = {"environment_factory": Game, "reward": "length", "max_completion_length": 20, "num_generations": 2}
_GRPO = {"reward": noisy, "eval_prompts": PROMPTS[:3], "eval_steps": 3, "max_completion_length": 4}
# An epoch is three steps, the last of them short; with reuse it is six.
SCENARIOS = {
    "grpo": _GRPO | {"target_kl": 0.01, "lr_scheduler_type": "cosine", "warmup_steps": 2},
    "reuse": _GRPO | {"num_iterations": 2, "target_kl": 0.01, "dtype": "bfloat16"},
    "lora": _GRPO | {"lora_r": 2},
    "stale": _GRPO | {"max_staleness": 2},
    "agent": _GRPO | _AGENT | {"lora_r": 2, "num_iterations": 2},
    "own-agent": {
        "agent": summarising,
        "reward": result_length,
        "num_generations": 2,
        "max_completion_length": 30,
    },
    "sft": {"examples": EXAMPLES, "eval_examples": EXAMPLES[:2], "batch_size": 3, "weight_decay": 0.1},
    "dpo": {"examples": PAIRS, "eval_examples": PAIRS[:2], "batch_size": 3},
    "distill": {
        "prompts": PROMPTS,
        "eval_prompts": PROMPTS[:2],
        "prompts_per_step": 3,
        "num_generations": 2,
        "max_completion_length": 4,
    },
    "ngram": {"model": "ngram", "width": 8, "batch_size": 45},
    "llama": {"context": 12, "batch_size": 4, "dtype": "bfloat16", "lr_scheduler_type": "constant"},
}


def make_inputs(folder):
    folder = Path(folder)
    save_tiny(folder / "model", num_hidden_layers=1)
    save_tiny(folder / "teacher", num_hidden_layers=1, hidden_size=48, seed=1)
    save_agent(folder / "agent-model")
    (folder / "text.txt").write_text(TEXT)
    return folder


def train(inputs, scenario, output_dir, **changes):
    options = {
        "model": inputs / ("agent-model" if scenario.endswith("agent") else "model"),
        "max_steps": STEPS,
    }
    options |= SCENARIOS[scenario] | changes
    if "reward" in options:
        return tune(output_dir=output_dir, **options)
    options = {"output_dir": output_dir, "eval_steps": 3, "learning_rate": 1e-3, "device": "cpu"} | options
    if scenario == "distill":
        return tetherlm.distill(**{"teacher": inputs / "teacher"} | options)
    if "examples" in options:
        return (tetherlm.train_dpo if scenario == "dpo" else tetherlm.train_sft)(**options)
    return tetherlm.pretrain(**{"corpus": inputs / "text.txt"} | options)


def record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def steps_logged(folder):
    return [row["step"] for row in logged(folder)]


def assert_same_weights(folder, expected):
    torch.testing.assert_close(saved_weights(folder), saved_weights(expected), rtol=0, atol=0)


def _assert_close(ours, theirs):
    if isinstance(theirs, dict):
        keys = theirs.keys() - {"computed_tokens"}  # It depends on the plan and on the processes.
        ours, theirs = [ours[key] for key in keys], [theirs[key] for key in keys]
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            _assert_close(*pair)
    else:
        assert ours == (pytest.approx(theirs, rel=1e-3, abs=1e-4) if isinstance(theirs, float) else theirs)


@torch.no_grad()
def _log_probs(folder):
    model = AutoModelForCausalLM.from_pretrained(Path(folder, "model"))
    ids = torch.arange(48).view(4, 12) * 7 % model.config.vocab_size
    return model(ids).logits.log_softmax(-1)


def assert_equal_to_rounding(folder, expected):
    """The logs hold all that the expected ones do, and the models give the same log-probs.

    Single weights are not compared: where a gradient is nearly 0, Adam turns its rounding into a step.
    """
    ours, theirs = _log_probs(folder), _log_probs(expected)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    for log in Path(expected).glob("*.jsonl"):
        _assert_close(logged(folder, log.stem), logged(expected, log.stem))


def assert_identical(folder, expected):
    assert_same_weights(folder, expected)
    for name in ("metrics", "samples", "evals"):
        ours, theirs = logged(folder, name), logged(expected, name)
        # The timing of tools and agents changes the sampler's batches, and so its rounding.
        if any(map(record(expected)["settings"].get, ("environment_factory", "agent"))):
            gaps = [[row.pop("sampler_gap", 0) for row in rows] for rows in (ours, theirs)]
            assert gaps[0] == pytest.approx(gaps[1], abs=1e-5)
        assert ours == theirs, name
    assert record(folder)["status"] == "finished"
    assert not list(Path(folder).rglob(".*")), "something was left half done"


class StopError(Exception):
    pass


def stop_after(step):
    def callback(metrics):
        if metrics["step"] == step:
            raise StopError

    return callback
