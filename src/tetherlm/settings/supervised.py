"""The settings of `sft`, `dpo` and `pretrain`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from tetherlm.errors import InputError
from tetherlm.settings import types
from tetherlm.settings.base import option
from tetherlm.settings.shared import ChatOptions, ColumnOptions, PairColumnOptions, TokenizingOptions
from tetherlm.settings.training import RunOptions
from tetherlm.settings.types import LARGEST


class ExampleOptions(RunOptions, ChatOptions, ColumnOptions):
    examples: types.Rows = Field(description="The training examples: files or a corpus store.")
    eval_examples: types.OptionalRows = option(
        None, "Held-out examples, evaluated before and after training.", resumable=True, topic="Evaluation"
    )
    batch_size: int = option(8, "Examples per step, over all processes.", ge=1)
    max_length: int | None = option(
        None, "The most tokens in an example. By default, the model's limit.", topic="Data", ge=2
    )
    on_long_prompt: types.StopOrSkip = option(
        "stop", "What to do with an example over max_length. None is ever truncated.", topic="Data"
    )
    num_train_epochs: float = option(1.0, "Passes over the examples.", gt=0, le=LARGEST)
    lr_scheduler_type: types.Schedule = option("linear", "The learning rate's schedule after warm-up.")

    @model_validator(mode="after")
    def _has_held_out(self) -> Self:
        if self.eval_steps is not None and self.eval_examples is None:
            raise InputError("eval_steps has nothing to evaluate on. Set eval_examples, or drop eval_steps.")
        return self


class SftSettings(ExampleOptions):
    """Tune a model on examples of what it should write."""

    example = "--model HuggingFaceTB/SmolLM2-135M-Instruct --examples train.jsonl --output-dir run"
    learning_rate: float | None = option(
        None, "The learning rate. By default 2e-5, or 2e-4 with LoRA.", ge=0, le=LARGEST
    )


class DpoSettings(PairColumnOptions, ExampleOptions):
    """Tune a model to prefer the chosen reply of each pair, with DPO."""

    example = "--model HuggingFaceTB/SmolLM2-135M-Instruct --examples pairs.jsonl --output-dir run"
    beta: float = option(
        0.1, "A higher beta keeps the model nearer to its start.", topic="Loss", gt=0, le=LARGEST
    )
    loss_type: Literal["sigmoid", "ipo"] = option("sigmoid", "The loss, as in TRL.", topic="Loss")
    learning_rate: float | None = option(
        None, "The learning rate. By default 1e-6, or 1e-5 with LoRA.", ge=0, le=LARGEST
    )


class PretrainSettings(RunOptions, TokenizingOptions):
    """Train a new model, or go on training one, to predict the next token."""

    example = "--corpus book.txt --model transformer --output-dir run"
    corpus: types.Data = Field(description="The training text: a file, a folder of files or a corpus store.")
    model: types.ModelOrConfig = option(
        "ngram", "ngram, transformer, a folder with only a config, or a Hugging Face model's name or folder."
    )
    context: int | None = option(
        None, "Tokens per window. By default 3 for ngram, 64 for transformer, else up to 1,024.", ge=1
    )
    stride: int | None = option(
        None, "Tokens between the starts of windows. By default 1 for ngram, else context.", ge=1
    )
    held_out: float = option(
        0.1, "The fraction of the corpus, at its end, kept for evaluation.", topic="Evaluation", ge=0, lt=1
    )
    batch_size: int | None = option(None, "Windows per step, over all processes.", ge=1)
    num_train_epochs: float | None = option(None, "Passes over the corpus.", gt=0, le=LARGEST)
    lr_scheduler_type: types.Schedule = option("linear", "The learning rate's schedule after warm-up.")
    width: int | None = option(None, "The hidden size of a new ngram or transformer.", topic="Model", ge=1)
    layers: int | None = option(None, "How many layers a new transformer has.", topic="Model", ge=1, le=1000)
