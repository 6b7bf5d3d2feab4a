"""Every option, declared once. Each is a flag, a Python keyword and a key in a config file."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tetherlm.errors import InputError
from tetherlm.others_names import advice_on
from tetherlm.text import excerpt

KlChoice = Literal["k1-reward", "k3-reward", "k3-loss", "k3-ratio-loss"]
K3_REWARD_WARNING = "kl='k3-reward' is for experiments: its gradient is biased, and it is known to collapse."

# A much larger factor overflows float32.
_LARGEST = 1e30
_BYTE_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


def in_reward(kl: str) -> bool:
    """Whether this KL choice goes in the reward, not in the loss."""
    return kl.endswith("-reward")


def refuse_scaled_kl_reward(kl: str, beta: float, scale_rewards: str) -> None:
    if beta > 0 and in_reward(kl) and scale_rewards != "none":
        raise InputError(
            f"scale_rewards={scale_rewards!r} cannot be used with kl={kl!r}: the KL correction is exact only "
            "for unscaled advantages, and where rewards tie, scaling erases beta. Either set "
            "scale_rewards='none', or take the KL out of the reward (kl='k3-ratio-loss', or beta=0)."
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _size_in_bytes(value: Any) -> Any:
    if value is None or (isinstance(value, int | float) and value >= 2**20):
        return value
    size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt])(i?b)?\s*", str(value).lower())
    if not size:
        raise ValueError("give a size with a unit, such as 6GiB or 800MB")
    return int(float(size[1]) * (1000 if size[3] == "b" else 1024) ** _BYTE_UNITS[size[2]])


def _json_object(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('give a JSON object, such as {"enable_thinking": false}') from None


def _path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _usable_temperature(value: float) -> float:
    if 0 < value < 1e-30:
        raise ValueError("dividing by it would overflow; 0 is greedy")
    return value


def option(default: Any, help: str, *, resumable: bool = False, text: str = "", **limits: Any) -> Any:
    """A setting. A `resumable` one may change on resume; `text` names a value that flags pass on unparsed."""
    return Field(
        default, description=help, json_schema_extra={"resumable": resumable, "text": text}, **limits
    )


PathText = Annotated[str, BeforeValidator(_path_text), Field(min_length=1)]
# A name or path, or in Python the object itself.
Source = Annotated[Any, BeforeValidator(_path_text)]
Temperature = Annotated[float, AfterValidator(_usable_temperature)]
OneOrMany = BeforeValidator(_as_list)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())
    positional: ClassVar[str] = ""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, or raise an `InputError` that names the setting, its value and the fix."""
        cls.refuse_unknown(values)
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "string_pattern_mismatch":
            reason = f"give {cls.model_fields[str(problem['loc'][0])].description}".rstrip(".")
        if not problem["loc"]:
            raise InputError(reason)
        name = str(problem["loc"][0])
        if problem["type"] == "missing":
            shown = name.upper() if name == cls.positional else flag(name)
            raise InputError(f"{shown} is required. {cls.model_fields[name].description}")
        raise InputError(
            f"{name} ({flag(name)}) is {excerpt(problem['input'], 200)}: {reason[0].lower()}{reason[1:]}."
        )

    @classmethod
    def refuse_unknown(cls, values: Mapping[str, Any]) -> None:
        def advice(name: str) -> str:
            close = difflib.get_close_matches(name.lower(), cls.model_fields, n=1, cutoff=0.65)
            guess = f"Did you mean {close[0]!r}?" if close else "--help lists the settings."
            return advice_on(name, set(cls.model_fields)) or guess

        lines = [f"{excerpt(name)}. {advice(name)}" for name in values if name not in cls.model_fields]
        if lines:
            raise InputError(
                "\n  ".join(["Unknown settings:", *lines]) if lines[1:] else f"Unknown setting {lines[0]}"
            )

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_value_for_a_number(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        has_truth_value = any(
            isinstance(one, bool) for one in (value if isinstance(value, list | tuple) else [value])
        )
        if has_truth_value and re.search(r"\b(int|float)\b", str(annotation)):
            raise ValueError("give a number")
        return value

    def with_defaults(self, **defaults: object) -> Self:
        """With these values for the settings that were left as None."""
        return self.model_copy(
            update={name: one for name, one in defaults.items() if getattr(self, name) is None}
        )

    @classmethod
    def trait(cls, name: str, trait: str) -> Any:
        traits = cls.model_fields[name].json_schema_extra
        return traits[trait] if isinstance(traits, dict) else None


class ModelOptions(Settings):
    model: Source = option(..., "A Hugging Face model's name or folder.", text="NAME_OR_FOLDER")
    device: str = option(
        "auto", "auto, cpu, cuda or cuda:N.", resumable=True, pattern=r"^(auto|cpu|cuda(:\d+)?)$"
    )
    dtype: Literal["auto", "float32", "bfloat16"] = option(
        "auto", "Compute precision: bfloat16 on a GPU that has it, else float32."
    )
    trust_remote_code: bool = option(False, "Allow a model's own code to run.", resumable=True)
    seed: int = option(0, "Seeds sampling, shuffling and new weights.", ge=0, lt=2**63)


class EncodingOptions(Settings):
    encoding: str | None = option(
        None, "The encoding of files with no byte-order mark, if not Unicode.", resumable=True
    )


class MemoryOptions(Settings):
    memory: Annotated[int | None, BeforeValidator(_size_in_bytes)] = option(
        None,
        "Bounds the device's peak memory (the process's on a CPU), such as 6GiB. By default, what is free.",
        resumable=True,
        text="SIZE",
        gt=0,
    )


class ChatOptions(Settings):
    system_prompt: str | None = option(None, "A system message for prompts that have none.")
    chat: Literal["auto", "on", "off"] = option(
        "auto", "auto applies the chat template if there is one and the text is not templated already."
    )
    chat_template_kwargs: Annotated[dict[str, Any] | None, BeforeValidator(_json_object)] = option(
        None, 'Extra template variables, such as {"enable_thinking": false}.', text="JSON"
    )
    chat_template_path: PathText | None = option(
        None, "Another chat template: a Jinja file, a model's name or folder, or chatml-tools."
    )

    @model_validator(mode="before")
    @classmethod
    def _chat_from_bool(cls, values: dict[str, Any]) -> dict[str, Any]:
        chat = values.get("chat")
        return {**values, "chat": "on" if chat else "off"} if isinstance(chat, bool) else values


class ColumnOptions(EncodingOptions):
    prompt_column: str | None = option(None, "The prompt's column, dotted if nested. Found by default.")
    answer_column: str | None = option(None, "The answer's column, dotted if nested. Found by default.")
    prompt_template: str | None = option(None, 'Builds the prompt from columns: "{instruction}\\n{input}".')


class EpisodeOptions(Settings):
    tools: Annotated[list[Any] | None, OneOrMany] = option(
        None, "Functions that the model may call: FILE.py:NAME or package.module:NAME.", text="SPEC"
    )
    environment_factory: Any = option(
        None, "A class or function that makes an episode's environment.", text="SPEC"
    )
    max_tool_calling_iterations: int | None = option(
        None, "The most rounds of tool results or user replies.", ge=0
    )
    tool_timeout: float = option(
        60.0, "Seconds for one call of a tool or an environment.", resumable=True, gt=0
    )
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]] | None, OneOrMany] = option(
        None, "The token that completes one of these ends the completion."
    )
    skip_special_tokens: bool = option(True, "Off shows rewards special tokens, such as [THINK].")


class TaskOptions(EpisodeOptions, ChatOptions, ColumnOptions):
    """Prompts and the rewards that judge their completions."""

    prompts: Source = option(..., "A file of prompts, or a corpus store.", text="FILE_OR_STORE")
    reward: Annotated[list[Any] | None, OneOrMany] = option(
        None,
        "number, math, exact, regex:PATTERN, finished, length, classifier:MODEL[:LABEL], FILE.py:FUNCTION "
        "or package.module:FUNCTION.",
        text="SPEC",
    )
    reward_weights: Annotated[list[float] | None, OneOrMany] = option(
        None, "One a reward; by default 1 each."
    )
    reward_timeout: float = option(600.0, "Seconds that one call of a reward may take.", resumable=True, gt=0)
    on_reward_error: Literal["stop", "skip"] = option(
        "stop", "skip leaves a failed call's rows unscored.", resumable=True
    )
    on_long_prompt: Literal["stop", "skip"] = option("stop", "For a prompt that leaves no room to reply.")
    max_completion_length: int = option(256, "The most tokens in a completion.", ge=1)
    temperature: float = option(1.0, "Samples come from the plain softmax at this temperature.", ge=1e-12)
    pass_reward: str | None = option(
        None, "The reward, of two values, that pass@k goes by. By default the first.", resumable=True
    )

    @model_validator(mode="after")
    def _one_weight_a_reward(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward or ()):
            raise InputError(
                f"reward_weights has {len(self.reward_weights)} values for {len(self.reward or ())} rewards. "
                "Give one weight a reward."
            )
        return self


class TrainingOptions(MemoryOptions, ModelOptions):
    """How a model is trained, by a job or by a user's own loop."""

    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 does not clip.", ge=0)
    weight_decay: float = option(
        0.0, "AdamW's decay, of all weights but norms and biases.", ge=0, le=_LARGEST
    )
    adam_beta1: float = option(0.9, "How slowly Adam's mean gradient changes.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "How slowly its mean squared gradient changes.", ge=0, lt=1)
    adam_epsilon: float = option(1e-8, "Added to the root of that.", ge=1e-30, le=_LARGEST)
    lora_r: int = option(0, "LoRA's rank; 0 trains every weight.", ge=0)
    lora_alpha: float = option(32.0, "LoRA's scale is lora_alpha / lora_r.", gt=0, le=_LARGEST)
    lora_target_modules: Annotated[list[str] | None, OneOrMany] = option(
        None, "By default, every linear layer but the head."
    )
    load_in_4bit: bool = option(False, "QLoRA: keep the base model in 4 bits. It needs lora_r.")
    shard: bool = option(
        False, "Under torchrun, divide the model among the processes (FSDP2).", resumable=True
    )
    save_dtype: Literal["float32", "bfloat16", "float16"] = option(
        "float32", "The precision of model/.", resumable=True
    )

    @model_validator(mode="after")
    def _shardable(self) -> Self:
        if self.load_in_4bit and self.shard:
            raise InputError("Weights in 4 bits cannot be sharded. Drop load_in_4bit or shard.")
        return self


class TrainerSettings(TrainingOptions, ChatOptions):
    """The options of `tetherlm.Trainer`."""

    reference: Source = option(None, "The reference model, if not the starting one. False keeps none.")


class RunOptions(TrainingOptions):
    """What the training jobs share."""

    output_dir: PathText = option(..., "The run's folder. The same command resumes it.", resumable=True)
    overwrite: bool = option(False, "Start again in a folder that holds a run.", resumable=True)
    dry_run: bool = option(False, "Check the settings and data, show the plan, and stop.", resumable=True)
    max_steps: int | None = option(None, "Optimizer steps to take; epochs repeat as needed.", ge=1)
    learning_rate: float | None = option(
        None, "The default depends on the job and the model.", ge=0, le=_LARGEST
    )
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = option("constant", "The rate after warm-up.")
    warmup_steps: int = option(0, "Steps over which the learning rate rises.", ge=0)
    warmup_ratio: float = option(0.0, "The same, as a share of all steps.", ge=0, le=1)
    save_steps: int | None = option(
        None, "Steps between checkpoints; by default, every five minutes.", resumable=True, ge=1
    )
    save_total_limit: int = option(2, "How many checkpoints are kept.", resumable=True, ge=1)
    eval_steps: int | None = option(
        None, "Also evaluate every this many steps, and keep the best model.", resumable=True, ge=1
    )
    report_to: Annotated[list[Literal["tensorboard", "wandb", "none"]] | None, OneOrMany] = option(
        None, "Also send the metrics to these trackers.", resumable=True
    )

    @model_validator(mode="after")
    def _one_warm_up(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise InputError("warmup_steps and warmup_ratio both set the warm-up. Keep one.")
        return self


class GrpoSettings(RunOptions, TaskOptions):
    """Tune a model toward a reward with GRPO."""

    prompts: Source = option(
        None,
        "A file of prompts, or a corpus store. Required, unless an environment supplies them.",
        text="FILE_OR_STORE",
    )
    reference: Source = option(None, "The KL's anchor, if not the starting model.", text="NAME_OR_FOLDER")
    prompts_per_step: int = option(16, "Prompts in a rollout.", ge=1)
    num_generations: int = option(8, "Completions a prompt.", ge=2)
    num_train_epochs: float = option(
        1.0, "Passes over the prompts, unless max_steps is set.", gt=0, le=_LARGEST
    )
    learning_rate: float | None = option(None, "By default 1e-6, or 1e-5 with LoRA.", ge=0, le=_LARGEST)
    beta: float = option(0.05, "The weight of the KL penalty. At 0 no reference is kept.", ge=0, le=_LARGEST)
    kl: KlChoice = option("k1-reward", "The KL estimator and where it goes.")
    target_kl: float | None = option(None, "Adapt beta toward this KL, in nats a completion.", gt=0)
    scale_rewards: Literal["none", "group", "batch"] = option("none", "Divide advantages by a deviation.")
    loss_type: Literal["dr_grpo", "dapo", "grpo", "cispo"] = option("dr_grpo", "The loss, as in TRL.")
    importance_sampling_level: Literal["token", "sequence"] = option("token", "sequence is GSPO.")
    dynamic_sampling: int = option(
        0, "More draws of prompts a step, to replace groups whose rewards tie.", ge=0
    )
    advantage_function: Any = option(
        None, "Turns a group's rewards into advantages, in place of centring.", text="SPEC"
    )
    num_iterations: int = option(1, "Optimizer steps taken on each rollout.", ge=1)
    epsilon: float = option(
        0.2, "How far a reused rollout's probability ratio may fall or rise.", ge=0, le=_LARGEST
    )
    epsilon_high: float | None = option(None, "How far it may rise, if that differs.", ge=0, le=_LARGEST)
    mask_truncated_completions: bool = option(False, "Do not train on completions that were cut off.")
    eval_prompts: Source = option(
        None, "Held-out prompts, scored before and after.", resumable=True, text="FILE_OR_STORE"
    )
    log_samples: int = option(8, "Completions kept a step; -1 keeps all.", resumable=True, ge=-1)
    allow_changed_reward: bool = option(
        False, "Resume although the code of a reward or a tool was repaired.", resumable=True
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        refuse_scaled_kl_reward(self.kl, self.beta, self.scale_rewards)
        if self.prompts is None and self.environment_factory is None:
            raise InputError("--prompts is required. A file of prompts, or a corpus store.")
        if self.prompts is None and not self.max_steps:
            raise InputError("With no prompts there are no epochs to count. Set max_steps, or give prompts.")
        if self.advantage_function is not None and self.scale_rewards != "none":
            raise InputError(
                "advantage_function takes the place of scale_rewards. Scale inside it, or drop it."
            )
        if self.target_kl is not None and self.beta == 0:
            raise InputError(
                "target_kl adapts beta, which cannot start from 0. Set beta above 0, such as 0.05."
            )
        if self.reference is not None and self.beta == 0:
            raise InputError("At beta 0 a reference has no effect. Set beta above 0, or drop reference.")
        if self.eval_steps is not None and self.eval_prompts is None:
            raise InputError("eval_steps has nothing to evaluate on. Set eval_prompts, or drop eval_steps.")
        return self


class SftSettings(RunOptions, ChatOptions, ColumnOptions):
    """Tune a model on examples of what it should write."""

    examples: Source = option(..., "A file of examples, or a corpus store.", text="FILE_OR_STORE")
    eval_examples: Source = option(
        None, "Held-out examples, scored before and after.", resumable=True, text="FILE_OR_STORE"
    )
    batch_size: int = option(8, "Examples a step, over all processes.", ge=1)
    max_length: int | None = option(
        None, "The most tokens in an example; by default the model's limit.", ge=2
    )
    on_long_prompt: Literal["stop", "skip"] = option("stop", "For an example over that. None is ever cut.")
    num_train_epochs: float = option(
        1.0, "Passes over the examples, unless max_steps is set.", gt=0, le=_LARGEST
    )
    learning_rate: float | None = option(None, "By default 2e-5, or 2e-4 with LoRA.", ge=0, le=_LARGEST)
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = option("linear", "The rate after warm-up.")

    @model_validator(mode="after")
    def _has_held_out(self) -> Self:
        if self.eval_steps is not None and self.eval_examples is None:
            raise InputError("eval_steps has nothing to evaluate on. Set eval_examples, or drop eval_steps.")
        return self


class TokenizingOptions(EncodingOptions):
    tokenizer: PathText | None = option(None, "char, word, or a Hugging Face model's name or folder.")
    terminator: str | None = option(
        None, "The text that ends a document (\\n: one a line). By default, a file."
    )
    vocab_size: int = option(65536, "The most words that the word tokenizer keeps.", ge=1)


class PretrainSettings(RunOptions, TokenizingOptions):
    """Train a new model, or go on training one, to predict the next token."""

    corpus: Source = option(..., "A text file, a folder of them, or a corpus store.", text="FILE_OR_STORE")
    model: Source = option(
        "ngram",
        "ngram, transformer, a folder with only a config, or a Hugging Face model's name or folder.",
        text="NAME_OR_FOLDER",
    )
    context: int | None = option(
        None, "Tokens in a window: 3 for ngram, 64 for transformer, else 1,024 or the model's limit.", ge=1
    )
    stride: int | None = option(None, "Tokens between windows: 1 for ngram, else the context.", ge=1)
    held_out: float = option(
        0.1, "The share of the corpus, at its end, that is never trained on.", ge=0, lt=1
    )
    batch_size: int | None = option(None, "Windows a step, over all processes.", ge=1)
    num_train_epochs: float | None = option(
        None, "Passes over the corpus, unless max_steps is set.", gt=0, le=_LARGEST
    )
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = option("linear", "The rate after warm-up.")
    width: int | None = option(None, "The hidden size of a new n-gram model or transformer.", ge=1)
    layers: int | None = option(None, "The layers of a new transformer.", ge=1, le=1000)


class OutputOptions(Settings):
    """What `generate` and `eval` share."""

    temperature: Temperature = option(1.0, "0 is greedy.", ge=0)
    top_k: int = option(0, "Sample from this many likeliest tokens; 0 keeps all.", ge=0)
    top_p: float = option(
        1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1
    )
    output: PathText | None = option(None, "A JSON Lines file to write each completion to.")
    overwrite: bool = option(False, "Replace that file if it exists.")


class GenerateSettings(OutputOptions, MemoryOptions, ColumnOptions, ChatOptions, ModelOptions):
    """Continue a prompt, or each prompt of a file."""

    prompt: Any = option("", "The text to continue or answer; it may be empty.", text="TEXT")
    prompts: Source = option(
        None, "A file of prompts, or a corpus store, in its place.", text="FILE_OR_STORE"
    )
    on_long_prompt: Literal["stop", "skip"] = option("stop", "For one of those that leaves no room to reply.")
    num_generations: int = option(1, "Completions a prompt.", ge=1)
    max_completion_length: int = option(256, "The most tokens in a completion.", ge=1)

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

    num_generations: int = option(8, "Sampled completions a prompt.", ge=1)
    reference: Source = option(None, "Also measure the KL to this model.", text="NAME_OR_FOLDER")


class IngestSettings(TokenizingOptions):
    """Stream files, folders, .gz or standard input (-) into a corpus store."""

    positional = "files"
    files: Annotated[list[PathText], OneOrMany] = option([], "Files or folders; - is standard input.")
    store: PathText = option(..., "A folder, or postgresql://user@host/db#name.")
    append: bool = option(False, "Add to an existing corpus, keeping its ids.")
    replace: bool = option(False, "Replace an existing corpus.")


class InspectSettings(Settings):
    """Show a corpus's size, vocabulary and samples."""

    positional = "store"
    store: PathText = option(..., "A folder, or postgresql://user@host/db#name.")
    sample: int = option(3, "Random samples to show.", ge=0)
    verify: bool = option(False, "Read every block and check its checksum.")


class ReportSettings(Settings):
    """Write one page that shows a run, or overlays several."""

    positional = "runs"
    runs: list[PathText] = option(..., "Output folders.", min_length=1)
    output: PathText | None = option(None, "By default report.html: in a single run's folder, else here.")


class MergeSettings(Settings):
    """Make a plain model, for serving, of a LoRA adapter or a checkpoint."""

    model: PathText = option(..., "The adapter's folder, a run's folder, or a checkpoint.")
    output_dir: PathText = option(..., "A new folder for the merged model.")
    save_dtype: Literal["float32", "bfloat16", "float16"] = option("float32", "The merged model's precision.")
    trust_remote_code: bool = option(False, "Allow a model's own code to run.")
