"""The settings of `generate`, `eval`, `serve` and `Trainer.sample`."""

from typing import Self

from pydantic import Field, model_validator

from tetherlm.errors import InputError
from tetherlm.settings import types
from tetherlm.settings.base import Settings, flag, option
from tetherlm.settings.shared import (
    MODEL_HELP,
    ChatOptions,
    ColumnOptions,
    MemoryOptions,
    ModelOptions,
    PromptOptions,
    TaskOptions,
)


class OutputOptions(Settings):
    topic = "Sampling"
    temperature: types.Temperature = option(1.0, "The sampling temperature. 0 is greedy.", ge=0)
    top_k: int = option(0, "Sample from only the k likeliest tokens. 0 keeps all.", ge=0)
    top_p: float = option(1.0, "Sample from the likeliest tokens that sum to this probability.", gt=0, le=1)
    output: types.OptionalPath = option(
        None, "Write each completion to this JSON Lines file.", topic="Output"
    )
    overwrite: bool = option(False, "Replace the output file if it exists.", topic="Output")


class SampleSettings(Settings):
    """The arguments of `Trainer.sample`."""

    num_generations: int = option(1, "Completions per prompt.", ge=1)
    max_completion_length: int = option(256, "The most tokens in a completion.", ge=1)
    temperature: types.Temperature = option(1.0, "The sampling temperature. 0 is greedy.", ge=0)
    stop_strings: types.Texts = option(None, "End a completion at any of these strings.")


class GenerateSettings(OutputOptions, MemoryOptions, PromptOptions, ModelOptions):
    """Continue a prompt, or each prompt of a file."""

    example = '--model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is 4+11?"'
    topic = "Data"
    model: types.Model = Field(description=MODEL_HELP, kw_only=False)
    prompt: types.Prompt = Field(default="", description="The text to continue or answer.", kw_only=False)  # type: ignore[arg-type]
    prompts: types.OptionalRows = option(None, "Many prompts, instead of one: files or a corpus store.")
    num_generations: int = option(1, "Completions per prompt.", topic="Sampling", ge=1)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompts is not None and self.prompt:
            raise InputError("prompt and prompts both say what to continue. Keep one.")
        if self.prompts is None and (
            idle := sorted(self.model_fields_set & ColumnOptions.model_fields.keys())
        ):
            raise InputError(
                f"{idle[0]} ({flag(idle[0])}) is for a file of prompts. Give --prompts, or drop it."
            )
        return self


class EvalSettings(OutputOptions, MemoryOptions, TaskOptions, ModelOptions):
    """Measure a model's reward on a set of prompts."""

    example = "--model HuggingFaceTB/SmolLM2-135M-Instruct --prompts test.jsonl --reward number"
    needs_one_of = (("reward", "environment_factory", "reference"),)
    num_generations: int = option(8, "Sampled completions per prompt.", ge=1)
    reference: types.Reference = option(None, "Also measure the KL divergence to this model.", topic="Model")


class ServeSettings(MemoryOptions, ChatOptions, ModelOptions):
    """Serve a model to OpenAI's clients."""

    example = "--model HuggingFaceTB/SmolLM2-135M-Instruct --port 8000"
    topic = "Options"
    host: str = option("127.0.0.1", "The address to listen on. Any but loopback needs --api-key.")
    port: int = option(8000, "The port to listen on. 0 takes a free one.", ge=0, le=65535)
    api_key: str | None = option(None, "The key that clients must send.", min_length=1, repr=False)
    max_completion_length: int = option(
        1024, "The most tokens in a reply to a request without max_tokens.", topic="Sampling", ge=1
    )

    @model_validator(mode="after")
    def _key_beyond_loopback(self) -> Self:
        if self.api_key is None and self.host not in ("127.0.0.1", "::1", "localhost"):
            raise InputError(f"Other machines may reach the host {self.host!r}. Set api_key (--api-key).")
        return self
