"""The options of `Trainer`, and those that every training job adds to them."""

from typing import Self

from pydantic import Field, model_validator

from tetherlm.errors import InputError
from tetherlm.settings import types
from tetherlm.settings.base import Settings, option
from tetherlm.settings.shared import MODEL_HELP, ChatOptions, MemoryOptions, ModelOptions
from tetherlm.settings.types import LARGEST


class LoraOptions(Settings):
    topic = "LoRA"
    lora_r: int = option(0, "LoRA's rank, such as 16. At 0, all weights are trained.", ge=0)
    lora_alpha: float = option(32.0, "LoRA's update is scaled by lora_alpha / lora_r.", gt=0, le=LARGEST)
    lora_target_modules: types.Texts = option(
        None, "The modules that LoRA adapts. By default, every linear layer but the output layer."
    )
    load_in_4bit: bool = option(False, "QLoRA: keep the base model in 4 bits. It needs lora_r.")


class TrainingOptions(LoraOptions, MemoryOptions, ModelOptions):
    """How a model is trained, by a job or by a user's own loop."""

    topic = "Optimizer"
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm. 0 turns clipping off.", ge=0)
    weight_decay: float = option(0.0, "AdamW's weight decay, except of norms and biases.", ge=0, le=LARGEST)
    adam_beta1: float = option(0.9, "Adam's beta1.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "Adam's beta2.", ge=0, lt=1)
    adam_epsilon: float = option(1e-8, "Adam's epsilon.", ge=1e-30, le=LARGEST)
    shard: bool = option(False, "Shard the model under torchrun (FSDP2).", resumable=True, topic="Model")
    save_dtype: types.SaveDtype = option(
        "float32", "The saved model's precision.", resumable=True, topic="Model"
    )

    @model_validator(mode="after")
    def _shardable(self) -> Self:
        if self.load_in_4bit and self.shard:
            raise InputError("Weights in 4 bits cannot be sharded. Drop load_in_4bit or shard.")
        return self


class TrainerSettings(TrainingOptions, ChatOptions):
    """The options of `tetherlm.Trainer`."""

    model: types.Model = Field(description=MODEL_HELP, kw_only=False)
    reference: types.ReferenceOrFalse = option(
        None, "The reference model. By default, the starting model. False keeps none."
    )
    max_length: int | None = option(
        None, "The most tokens in an episode. By default, the model's limit.", ge=2
    )


class CheckpointOptions(Settings):
    topic = "Checkpoints and logs"
    output_dir: types.PathText = Field(
        description="The run's folder. Repeat the command to resume the run.",
        json_schema_extra={"resumable": True},
    )
    overwrite: bool = option(False, "Replace the run in output_dir, instead of resuming it.", resumable=True)
    save_steps: int | None = option(
        None, "Steps between checkpoints. By default, one is saved every five minutes.", resumable=True, ge=1
    )
    save_total_limit: int = option(2, "How many checkpoints to keep.", resumable=True, ge=1)
    report_to: types.Trackers = option(None, "Also send the metrics to these trackers.", resumable=True)


class RunOptions(CheckpointOptions, TrainingOptions):
    """What the training jobs share."""

    topic = "Training"
    dry_run: bool = option(False, "Check the settings and data, show the plan, and stop.", resumable=True)
    max_steps: int | None = option(None, "Optimizer steps to take. It overrides num_train_epochs.", ge=1)
    learning_rate: float | None = option(
        None, "The learning rate. By default it depends on the model.", ge=0, le=LARGEST
    )
    lr_scheduler_type: types.Schedule = option("constant", "The learning rate's schedule after warm-up.")
    warmup_steps: int = option(0, "Steps of learning-rate warm-up.", ge=0)
    warmup_ratio: float = option(0.0, "Learning-rate warm-up, as a fraction of all steps.", ge=0, le=1)
    eval_steps: int | None = option(
        None, "Steps between evaluations. The best model is kept.", resumable=True, topic="Evaluation", ge=1
    )

    @model_validator(mode="after")
    def _one_warm_up(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise InputError("warmup_steps and warmup_ratio both set the warm-up. Keep one.")
        return self
