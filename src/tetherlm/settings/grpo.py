"""The settings of `grpo`."""

import re
from typing import Literal, Self

from pydantic import model_validator

from tetherlm.errors import InputError
from tetherlm.settings import types
from tetherlm.settings.base import Settings, flag, option
from tetherlm.settings.shared import TaskOptions
from tetherlm.settings.training import RunOptions
from tetherlm.settings.types import LARGEST

KlChoice = Literal["k1-reward", "k3-reward", "k3-loss", "k3-ratio-loss"]
K3_REWARD_WARNING = "kl='k3-reward' is for experiments: its gradient is biased, and it is known to collapse."

_SERVER_URL = re.compile(
    r"https?://([^\s/?#\[\]]*@)?([\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?(/[\w./-]*)?", re.ASCII
)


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


class KlOptions(Settings):
    topic = "KL penalty"
    beta: float = option(0.05, "The KL coefficient. At 0 no reference model is kept.", ge=0, le=LARGEST)
    kl: KlChoice = option("k1-reward", "The KL estimator, and whether it goes in the reward or the loss.")
    target_kl: float | None = option(None, "Adapt beta to reach this KL, in nats per completion.", gt=0)
    reference: types.Reference = option(None, "The KL's reference model. By default, the starting model.")


class LossOptions(Settings):
    topic = "Loss"
    loss_type: Literal["dr_grpo", "dapo", "grpo", "cispo"] = option("dr_grpo", "The policy loss, as in TRL.")
    scale_rewards: Literal["none", "group", "batch"] = option(
        "none", "Divide advantages by the standard deviation of the group's or the batch's rewards."
    )
    advantage_function: types.Function = option(
        None, "A function from a group's rewards to advantages. By default, the mean is subtracted."
    )
    importance_sampling_level: Literal["token", "sequence"] = option(
        "token", "One importance ratio per token, or one per completion as in GSPO."
    )
    num_iterations: int = option(1, "Optimizer steps to take on each batch of completions.", ge=1)
    epsilon: float = option(0.2, "PPO's clipping range for the importance ratio.", ge=0, le=LARGEST)
    epsilon_high: float | None = option(
        None, "The upper clipping range. By default, epsilon. With cispo, the ratio's cap.", ge=0, le=LARGEST
    )
    mask_truncated_completions: bool = option(False, "Do not train on completions that were cut off.")


class GrpoSettings(LossOptions, KlOptions, RunOptions, TaskOptions):
    """Tune a model toward a reward with GRPO."""

    topic = "Sampling"
    example = (
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --prompts train.jsonl --reward number --output-dir run"
    )
    needs_one_of = (("prompts", "environment_factory"), ("reward", "environment_factory", "reference"))
    prompts: types.OptionalRows = option(None, "The training prompts: files or a corpus store.")
    prompts_per_step: int = option(16, "Prompts per step, over all processes.", ge=1)
    num_generations: int = option(8, "Completions per prompt: the size of a group.", ge=2)
    dynamic_sampling: int = option(
        0, "The most extra sampling rounds per step, to replace groups whose rewards all tie.", ge=0
    )
    max_staleness: int = option(
        0, "Sample each step's completions this many steps ahead, and train while their rewards run.", ge=0
    )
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
    learning_rate: float | None = option(
        None, "The learning rate. By default 1e-6, or 1e-5 with LoRA.", ge=0, le=LARGEST
    )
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
        topic="Rewards",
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
    def _consistent(self) -> Self:
        refuse_scaled_kl_reward(self.kl, self.beta, self.scale_rewards)
        if self.prompts is None and self.environment_factory is None:
            raise InputError("prompts (--prompts) is required, unless an environment supplies them.")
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

    @model_validator(mode="after")
    def _allows_staleness(self) -> Self:
        only_k1 = "only k1 in the plain reward leads to the right optimum on old samples"
        conflicts = (
            ("num_iterations", self.num_iterations > 1, "a reused rollout would grow older than that"),
            ("dynamic_sampling", self.dynamic_sampling, "it needs the rewards before it can sample on"),
            ("target_kl", self.target_kl, "beta would follow a KL that is several steps old"),
            ("kl", self.beta and self.kl != "k1-reward", only_k1),
            ("advantage_function", self.beta and self.advantage_function is not None, only_k1),
        )
        for name, is_set, reason in conflicts if self.max_staleness else ():
            if is_set:
                raise InputError(
                    f"max_staleness (--max-staleness) cannot be used with {name} ({flag(name)}): {reason}. "
                    "Drop one of them."
                )
        return self
