"""The settings of `grpo`."""

from typing import Literal, Self

from pydantic import model_validator

from tetherlm.errors import InputError
from tetherlm.settings import types
from tetherlm.settings.base import Settings, flag, option
from tetherlm.settings.on_policy import OnPolicyOptions
from tetherlm.settings.shared import TaskOptions
from tetherlm.settings.types import LARGEST

KlChoice = Literal["k1-reward", "k3-reward", "k3-loss", "k3-ratio-loss"]
K3_REWARD_WARNING = "kl='k3-reward' is for experiments: its gradient is biased, and it is known to collapse."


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


class GrpoSettings(LossOptions, KlOptions, OnPolicyOptions, TaskOptions):
    """Tune a model toward a reward with GRPO."""

    topic = "Sampling"
    example = (
        "--model HuggingFaceTB/SmolLM2-135M-Instruct --prompts train.jsonl --reward number --output-dir run"
    )
    needs_one_of = (("prompts", "environment_factory"), ("reward", "environment_factory", "reference"))
    num_generations: int = option(8, "Completions per prompt: the size of a group.", ge=2)
    dynamic_sampling: int = option(
        0, "The most extra sampling rounds per step, to replace groups whose rewards all tie.", ge=0
    )
    max_staleness: int = option(
        0, "Sample each step's completions this many steps ahead, and train while their rewards run.", ge=0
    )
    learning_rate: float | None = option(
        None, "The learning rate. By default 1e-6, or 1e-5 with LoRA.", ge=0, le=LARGEST
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        refuse_scaled_kl_reward(self.kl, self.beta, self.scale_rewards)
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
