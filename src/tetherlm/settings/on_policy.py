"""The options of the jobs that train on their own samples, and the settings of `distill`."""

import re
from typing import Self

from pydantic import Field, model_validator

from tetherlm.errors import InputError
from tetherlm.settings import types
from tetherlm.settings.base import option
from tetherlm.settings.shared import SamplingOptions
from tetherlm.settings.training import RunOptions
from tetherlm.settings.types import LARGEST

_SERVER_URL = re.compile(
    r"https?://([^\s/?#\[\]]*@)?([\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?(/[\w./-]*)?", re.ASCII
)


class OnPolicyOptions(RunOptions, SamplingOptions):
    topic = "Sampling"
    prompts: types.OptionalRows = option(None, "The training prompts: files or a corpus store.")
    prompts_per_step: int = option(16, "Prompts per step, over all processes.", ge=1)
    num_generations: int = option(8, "Completions per prompt.", ge=1)
    vllm_server_base_url: str | None = option(
        None,
        "Sample from this `vllm serve`, which must be able to read output_dir.",
        resumable=True,
        repr=False,
    )
    vllm_server_timeout: float = option(
        600.0, "Seconds to wait for its answer, and then to keep trying.", resumable=True, gt=0, le=10**6
    )
    num_train_epochs: float = option(1.0, "Passes over the prompts.", topic="Training", gt=0, le=LARGEST)
    eval_prompts: types.OptionalRows = option(
        None, "Held-out prompts, evaluated before and after training.", resumable=True, topic="Evaluation"
    )
    log_samples: int = option(
        8, "Completions to log per step. -1 logs all.", resumable=True, topic="Checkpoints and logs", ge=-1
    )
    allow_changed_reward: bool = option(
        False,
        "Resume even if a reward's, tool's or agent's code has changed.",
        resumable=True,
        topic="Checkpoints and logs",
    )

    @model_validator(mode="after")
    def _usable_server(self) -> Self:
        """A field's own validator would show the value, which may hold a key."""
        if self.vllm_server_base_url is None:
            return self
        if not (match := _SERVER_URL.fullmatch(self.vllm_server_base_url)) or int(match[3] or 0) >= 2**16:
            raise InputError(
                "vllm_server_base_url (--vllm-server-base-url) is not of the form http://HOST:8000. "
                "Give any key in VLLM_API_KEY."
            )
        if self.load_in_4bit:
            raise InputError(
                "vllm_server_base_url cannot be used with load_in_4bit (--load-in-4bit): the server would "
                "sample from other weights than are trained. Drop one of them."
            )
        return self

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        if self.prompts is None and self.environment_factory is None:
            raise InputError("prompts (--prompts) is required, unless an environment supplies them.")
        if self.prompts is None and not self.max_steps:
            raise InputError("With no prompts there are no epochs to count. Set max_steps, or give prompts.")
        if self.eval_steps is not None and self.eval_prompts is None:
            raise InputError("eval_steps has nothing to evaluate on. Set eval_prompts, or drop eval_steps.")
        return self


class DistillSettings(OnPolicyOptions):
    """Teach a model to predict as a teacher does, on its own completions."""

    example = (
        "--model distilbert/distilgpt2 --teacher openai-community/gpt2 --prompts train.jsonl --output-dir run"
    )
    needs_one_of = (("prompts", "environment_factory"),)
    teacher: types.Model = Field(
        description="The model to learn from: a name or folder. It needs the same tokenizer.",
        json_schema_extra={"topic": "Model"},
    )
    teacher_load_in_4bit: bool = option(False, "Keep the teacher in 4 bits.", topic="Model")
    learning_rate: float | None = option(
        None, "The learning rate. By default 2e-5, or 2e-4 with LoRA.", ge=0, le=LARGEST
    )

    @model_validator(mode="after")
    def _shardable_teacher(self) -> Self:
        if self.teacher_load_in_4bit and self.shard:
            raise InputError("Weights in 4 bits cannot be sharded. Drop teacher_load_in_4bit or shard.")
        return self
