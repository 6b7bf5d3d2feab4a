"""The same scripted conversation in TRL's own tool loop, on real models' chat templates."""

import pytest

from tests.episodes.scripted import add, call, ids_of, model_for, play
from tests.tiny import byte_tokenizer

PROMPT = [{"role": "user", "content": "Count."}]


class Counter:
    def reset(self, start, **row):
        self.count, self.row = start, row
        return f" Start at {start}."

    def get_reward(self):
        return float(self.count)

    def step(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    async def fail(self) -> str:
        """Fails."""
        raise ValueError("it broke")


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


JSON_TURNS = [
    "Well.\n" + call() + "\n" + call("step", '{"by": 4}'),
    call("nothing") + call("fail", "{}"),
    "Done.",
]
SCRIPTS = {
    "qwen2_5": ("<|im_end|>", JSON_TURNS),
    "qwen3": ("<|im_end|>", ["<think>\nhm\n</think>\n\n" + JSON_TURNS[0], *JSON_TURNS[1:]]),
    "qwen3_5_think": (
        "<|im_end|>",
        [
            "hm\n</think>\n\n" + xml("add", a=1, b=2),
            "\n</think>\n\n" + xml("step", by=4),
            "\n</think>\n\nDone.",
        ],
    ),
    "llama3_1": (
        "<|eot_id|>",
        ['{"name": "step", "parameters": {"by": 4}}', '{"name": "fail", "parameters": {}}', "Done."],
    ),
}


def noting(seen):
    def reward(prompts, completions, completion_ids, environments, start, **_):
        rows = [(one.count, one.row) for one in environments]
        seen.append((prompts, completions, completion_ids, rows, start))
        return [0.0] * len(prompts)

    return reward


def in_trl(folder, tokenizer, turns, **options):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [next(script)] * len(prompt_ids), None, None

    seen, script = [], iter(ids_of(turns, tokenizer))
    config = GRPOConfig(
        str(folder),
        per_device_train_batch_size=2,
        num_generations=2,
        use_cpu=True,
        bf16=False,
        report_to="none",
        **options,
    )
    row = {"prompt": PROMPT, "start": 3}
    trainer = Scripted(
        model_for(tokenizer),
        noting(seen),
        config,
        Dataset.from_list([row]),
        processing_class=tokenizer,
        tools=[add],
        environment_factory=Counter,
    )
    trainer.model.train()
    return trainer._generate_and_score_completions([row, row]), seen, trainer._metrics["train"]


@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
@pytest.mark.parametrize(
    ("template", "options"),
    [
        *((template, {}) for template in SCRIPTS),
        ("qwen2_5", {"max_tool_calling_iterations": 1}),
        ("qwen2_5", {"max_completion_length": 200}),
    ],
)
def test_messages_mask_and_reward_arguments_equal_trls(tmp_path, template, options):
    (end, turns), seen, options = SCRIPTS[template], [], {"max_completion_length": 800} | options
    batch, expected, metrics = in_trl(tmp_path / "trl", byte_tokenizer(template, end=end), turns, **options)
    agent = {"tools": add, "environment_factory": Counter, "prompts": [{"prompt": PROMPT, "start": 3}]}
    sample, ours = play(
        tmp_path / "ours", turns, byte_tokenizer(template, end=end), reward=noting(seen), **agent | options
    )
    assert seen == expected
    assert sample["prompt_ids"] == batch["prompt_ids"][0].tolist()
    assert sample["completion_mask"] == batch["tool_mask"][0].tolist()
    assert sample["messages"] == expected[0][1][0] and sample["messages"][0]["tool_calls"]
    assert ours["rewards/Counter"] == metrics["rewards/Counter/mean"][0] == 7
    assert ours["tool_calls"] == metrics["tools/call_frequency"][0]
    assert ours["tool_error_share"] == pytest.approx(metrics["tools/failure_frequency"][0])
    assert ours["completion_length"] == metrics["completions/mean_length"][0]
