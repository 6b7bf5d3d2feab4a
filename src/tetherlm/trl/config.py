"""TRL's settings, with `kl` added and four defaults changed."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import trl

from tetherlm.errors import InputError
from tetherlm.settings import KlChoice, in_reward, refuse_scaled_kl_reward

_KL_CHOICES = get_args(KlChoice)
_TRL_FIELDS = {setting.name: setting for setting in fields(trl.GRPOConfig)}


def _new_default(name: str, default: Any) -> Any:
    return field(default=default, metadata=_TRL_FIELDS[name].metadata)


@dataclass
class GRPOConfig(trl.GRPOConfig):
    """`trl.GRPOConfig`. Arguments that are not listed here are as in TRL.

    Args:
        kl: "k1-reward", "k3-reward", "k3-loss", or "k3-ratio-loss", which is what TRL does.
        beta: The weight of the KL. It is 0.05, so that the KL is on by default.
        scale_rewards: "none", because the KL in the reward is exact only for unscaled advantages.
        loss_type: "dr_grpo", which does not divide by the completions' lengths.
        disable_dropout: True, because dropout would make the policy differ from the reference.
    """

    kl: str = field(
        default="k1-reward",
        metadata={"help": "The KL estimator and where it goes.", "choices": list(_KL_CHOICES)},
    )
    beta: float = _new_default("beta", 0.05)
    scale_rewards: str = _new_default("scale_rewards", "none")
    loss_type: str = _new_default("loss_type", "dr_grpo")
    disable_dropout: bool = _new_default("disable_dropout", True)

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_kl(self)


def changed_defaults(config: GRPOConfig) -> str | None:
    """One line on the settings that are still at a default which is not TRL's."""
    changed = [
        f"{name}={getattr(config, name)!r} (TRL: {_TRL_FIELDS[name].default!r})"
        for name in GRPOConfig.__annotations__
        if name in _TRL_FIELDS and getattr(config, name) == getattr(GRPOConfig, name)
    ]
    if config.kl == GRPOConfig.kl and config.beta > 0:
        changed.insert(0, f"kl={config.kl!r} (TRL: 'k3-ratio-loss')")
    return f"tetherlm.trl's defaults differ from TRL's: {', '.join(changed)}." if changed else None


def resolve_kl(config: GRPOConfig) -> None:
    """Refuse settings that contradict `kl`, and set TRL's switch between its two in-loss forms."""
    if config.kl not in _KL_CHOICES:
        raise InputError(f"kl is {config.kl!r}. Use one of {', '.join(_KL_CHOICES)}.")
    if not 0 <= config.beta < math.inf:
        raise InputError(f"beta is {config.beta!r}. Use a finite weight of 0 or more, such as 0.05.")
    refuse_scaled_kl_reward(config.kl, config.beta, config.scale_rewards)
    if (
        config.beta > 0
        and in_reward(config.kl)
        and config.multi_objective_aggregation == "normalize_then_sum"
    ):
        raise InputError(
            f"multi_objective_aggregation='normalize_then_sum' cannot be used with kl={config.kl!r}: it "
            "scales advantages even with scale_rewards='none', and the KL correction is exact only for "
            "unscaled ones. Either use 'sum_then_normalize', or take the KL out of the reward "
            "(kl='k3-ratio-loss', or beta=0)."
        )
    if config.kl == "k3-ratio-loss" and not config.use_bias_correction_kl:
        raise InputError(
            "use_bias_correction_kl=False contradicts kl='k3-ratio-loss'. Drop it, or set kl='k3-loss'."
        )
    if config.kl == "k3-loss":
        config.use_bias_correction_kl = False
