"""The options for models, data and rewards that several jobs share."""

from typing import Literal, Self

from pydantic import Field, model_validator

from tetherlm.errors import InputError
from tetherlm.settings import types
from tetherlm.settings.base import Settings, option

MODEL_HELP = "A Hugging Face model's name or folder."


class ModelOptions(Settings):
    topic = "Model"
    model: types.Model = Field(description=MODEL_HELP)
    device: types.Device = option("auto", "cpu, cuda or cuda:N. auto prefers a GPU.", resumable=True)
    dtype: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "Compute precision. auto is bfloat16 on a GPU that has it, else float32."
    )
    trust_remote_code: bool = option(False, "Allow a model's own code to run.", resumable=True)
    seed: int = option(0, "The random seed for sampling, shuffling and new weights.", ge=0, lt=2**63)


class MemoryOptions(Settings):
    topic = "Model"
    memory: types.Size = option(
        None, "The GPU or CPU memory limit, as in 6GiB. By default, what is free.", resumable=True, gt=0
    )


class ChatOptions(Settings):
    topic = "Chat template"
    system_prompt: str | None = option(None, "A system message for prompts that have none.")
    chat: types.OnOrOff = option(
        "auto", "Apply the chat template. auto does if there is one and the text is not templated already."
    )
    chat_template_kwargs: types.JsonObject = option(
        None, 'Extra variables for the chat template, such as {"enable_thinking": false}.'
    )
    chat_template_path: types.OptionalPath = option(
        None, "The chat template to use: a Jinja file, a model's name or folder, or chatml-tools."
    )


class EncodingOptions(Settings):
    topic = "Data"
    encoding: str | None = option(None, "The encoding of non-Unicode files, as in cp1252.", resumable=True)


class ColumnOptions(EncodingOptions):
    prompt_column: str | None = option(None, "The prompt's column (a.b if nested). Detected by default.")
    answer_column: str | None = option(None, "The answer's column (a.b if nested). Detected by default.")
    prompt_template: str | None = option(None, 'Build prompts from columns, as in "{instruction}\\n{input}".')


class PairColumnOptions(ColumnOptions):
    answer_column: str | None = option(None, "The chosen reply's column. By default, `chosen`.")
    rejected_column: str | None = option(None, "The rejected reply's column. By default, `rejected`.")


class TokenizingOptions(EncodingOptions):
    tokenizer: types.OptionalPath = option(None, "char, word, or a Hugging Face model's name or folder.")
    terminator: str | None = option(
        None, "The text that ends a document, such as \\n. By default each file is one document."
    )
    vocab_size: int = option(65536, "The most words that the word tokenizer keeps.", ge=1)


class EpisodeOptions(Settings):
    topic = "Tools and environments"
    tools: types.Functions = option(
        None, "Functions that the model may call, as FILE.py:NAME or module:NAME."
    )
    environment_factory: types.Function = option(
        None, "A class or function that makes each episode's environment, as FILE.py:NAME."
    )
    mcp_config: types.FileOrObject = option(
        None,
        'An {"mcpServers": ...} JSON file, whose servers\' tools join --tools.',
        resumable=True,
        repr=False,
    )
    isolate_tools: bool = option(
        False, "Run tools and environments in child processes, which a timeout can end.", resumable=True
    )
    max_tool_calling_iterations: int | None = option(
        None, "The most rounds of tool results or environment replies in an episode.", ge=0
    )
    tool_timeout: float = option(
        60.0, "Seconds that one call of a tool or an environment may take.", resumable=True, gt=0
    )
    max_concurrent_episodes: int | None = option(
        None,
        "The most environments or agents open at once. By default, all of a step's.",
        resumable=True,
        ge=1,
    )
    agent: types.Function = option(
        None,
        "A function with its own loop, as FILE.py:NAME. It gets base_url and api_key for an OpenAI client.",
    )
    agent_command: types.Command = option(
        None,
        'A program with its own loop, as in "python agent.py". It gets OPENAI_BASE_URL and OPENAI_API_KEY.',
    )
    agent_timeout: float = option(
        600.0,
        "Seconds that an agent's episode may take, apart from waiting for the model.",
        resumable=True,
        gt=0,
    )
    stop_strings: types.Texts = option(None, "End a completion at any of these strings.", topic="Sampling")
    skip_special_tokens: bool = option(
        True, "Remove special tokens, such as [THINK], from the text that rewards see.", topic="Rewards"
    )

    @model_validator(mode="after")
    def _one_owner_of_the_loop(self) -> Self:
        ours = ("tools", "mcp_config", "environment_factory", "max_tool_calling_iterations")
        given = [name for name in ("agent", "agent_command", *ours) if getattr(self, name, None) is not None]
        if len(given) > 1 and given[0] not in ours:
            raise InputError(
                f"{given[0]} cannot be used with {given[1]}, since an agent runs its own loop and its own "
                "tools. Keep one."
            )
        return self


class PromptOptions(ChatOptions, ColumnOptions):
    topic = "Sampling"
    max_completion_length: int = option(256, "The most tokens in a completion.", ge=1)
    on_long_prompt: types.StopOrSkip = option(
        "stop", "What to do with a prompt that leaves no room for a completion.", topic="Data"
    )


class SamplingOptions(EpisodeOptions, PromptOptions):
    """Prompts, and how their episodes are played."""

    prompts: types.Rows = Field(description="The prompts: files or a corpus store.")
    temperature: float = option(1.0, "The sampling temperature.", topic="Sampling", ge=1e-12)
    on_reward_error: types.StopOrSkip = option(
        "stop",
        "When a reward, a reset or an agent fails, stop, or go on without it.",
        resumable=True,
        topic="Tools and environments",
    )


class TaskOptions(SamplingOptions):
    """Prompts, and the rewards that score their completions."""

    topic = "Rewards"
    reward: types.Functions = option(
        None,
        "The reward functions, each number, math, exact, regex:PATTERN, finished, length, "
        "classifier:MODEL[:LABEL], FILE.py:FUNCTION or package.module:FUNCTION.",
    )
    reward_weights: types.Numbers = option(None, "A weight for each reward function. By default, all are 1.")
    reward_timeout: float = option(600.0, "Seconds that one call of a reward may take.", resumable=True, gt=0)
    reward_concurrency: int = option(
        1,
        "Above 1, call plain reward functions in this many threads, one completion a call.",
        resumable=True,
        ge=1,
    )
    pass_reward: str | None = option(
        None, "The name of the pass-or-fail reward that pass@k uses. By default, the first.", resumable=True
    )

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """For a job without rewards: those of its settings that a task has."""
        return cls.model_construct(**{name: one for name, one in settings if name in cls.model_fields})

    @model_validator(mode="after")
    def _one_weight_a_reward(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward or ()):
            raise InputError(
                f"reward_weights has {len(self.reward_weights)} values for {len(self.reward or ())} rewards. "
                "Give one weight a reward."
            )
        return self
