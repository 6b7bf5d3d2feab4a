"""TRL's trainer, with the KL penalty moved from the loss to the advantages."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import trl
from torch import Tensor
from trl.trainer import grpo_trainer

from tetherlm.errors import InputError, RewardError, RunError
from tetherlm.ops.advantages import centre_in_groups, penalise, reward_penalty
from tetherlm.settings import K3_REWARD_WARNING, in_reward
from tetherlm.trl import patches
from tetherlm.trl.config import GRPOConfig, changed_defaults, resolve_kl

logger = logging.getLogger(__name__)

# In nats per completion. Equal models on equal inputs give 0, or rounding where their kernels differ.
_FIRST_KL_TOLERANCE = 0.01
_FIX = "Install the series that it is tested with: pip install 'trl>=1.20,<1.21'"
# The private parts of TRL that this trainer relies on.
_TRL_METHODS = (
    "_calculate_rewards",
    "_compute_loss",
    "_generate_and_score_completions",
    "_get_per_token_logps_and_entropies",
)
_TRL_FUNCTIONS = ("create_model_from_path", "disable_gradient_checkpointing")
_TRL_ATTRIBUTES = ("_logs", "_metrics", "beta", "num_generations_eval", "ref_model", "reward_weights")


@dataclass
class _RolloutValues:
    """What TRL computes on the way to a batch's advantages, and does not return."""

    scoring_inputs: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    rewards_by_function: Tensor | None = None


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with a choice of the KL estimator and where it goes.

    Args:
        model: The policy: a model's name or folder, or a loaded model.
        reward_funcs: A reward function or model, or a list of them, as in TRL.
        args: A `tetherlm.trl.GRPOConfig`.
        *more, **named: TRL's other arguments, which are passed on unchanged.
    """

    _rollout: _RolloutValues | None = None

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: GRPOConfig | None = None, *more: Any, **named: Any
    ) -> None:
        _check_trl()
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = GRPOConfig(f"{name.split('/')[-1]}-GRPO")
        if not isinstance(args, GRPOConfig):
            raise InputError(
                f"args is a {type(args).__module__}.{type(args).__name__}, which has no kl setting. "
                "Import both names: from tetherlm.trl import GRPOConfig, GRPOTrainer"
            )
        resolve_kl(args)  # Scripts often set fields after making the config.
        with patches.reference_copied_from(model):
            super().__init__(model, reward_funcs, args, *more, **named)
        _require(self, _TRL_ATTRIBUTES)
        if args.disable_dropout:
            patches.turn_dropout_off(self.model)
        self._kl_in_reward = in_reward(args.kl) and args.beta > 0
        self._shifts_positions = patches.padding_shifts_positions(self.model)
        self._overrides_called: set[str] = set()
        self._warnings_given: set[str] = set()
        if line := changed_defaults(args):
            self._warn_once(line)
        if self._kl_in_reward and args.kl == "k3-reward":
            self._warn_once(K3_REWARD_WARNING)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        config = self.model.config.get_text_config()
        with patches.config_dropout_off(config) if self.args.disable_dropout else nullcontext():
            loss = super().training_step(*args, **kwargs)
        # A TRL that bypassed either of these would apply the KL twice or never, with no sign of it.
        for name in ("_generate_and_score_completions", "_compute_loss"):
            if self._kl_in_reward and name not in self._overrides_called:
                raise _unsupported_trl(name)
        return loss

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._overrides_called.add("_generate_and_score_completions")
        rollout = self._rollout = _RolloutValues()
        try:
            batch = super()._generate_and_score_completions(inputs)
        finally:
            self._rollout = None
        # It must happen here: afterwards TRL shuffles the rows, and groups are lost.
        if self._kl_in_reward and self.beta != 0:
            batch["advantages"] = self._advantages_with_kl(batch, rollout)
        return batch

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        rewards_by_function = super()._calculate_rewards(*args, **kwargs)
        if self._rollout is not None:
            self._rollout.rewards_by_function = rewards_by_function
        return rewards_by_function

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._rollout is not None and self._rollout.scoring_inputs is None:
            self._rollout.scoring_inputs = (args, kwargs)
        if self._shifts_positions and in_reward(self.args.kl):
            model = patches.with_positions(model)
        elif self._shifts_positions:
            self._warn_once(
                f"kl={self.args.kl!r} scores as TRL does: padding shifts this model's positions, so prompts "
                "of unequal length get wrong log-probs. kl='k1-reward' corrects them."
            )
        return super()._get_per_token_logps_and_entropies(model, *args, **kwargs)

    def _compute_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        self._overrides_called.add("_compute_loss")
        # TRL needs the real beta to build and score the reference. Here it would add k3 to the loss.
        beta: float = self.beta
        self.beta: float = 0.0 if self._kl_in_reward else beta
        try:
            return super()._compute_loss(*args, **kwargs)
        finally:
            self.beta = beta

    def _advantages_with_kl(self, batch: dict[str, Any], rollout: _RolloutValues) -> Tensor:
        """This process's rows. A group may span processes, so the means are taken over all of them."""
        if "ref_per_token_logps" not in batch:
            raise _unsupported_trl("ref_per_token_logps")
        mask = batch["completion_mask"] * batch.get("tool_mask", 1)
        logps = self._policy_logps(batch, rollout)
        penalty = reward_penalty(self.args.kl, logps, batch["ref_per_token_logps"], mask)
        advantages, penalty, tokens = self.accelerator.gather((batch["advantages"], penalty, mask.sum(1)))

        rewards = self._total_rewards(rollout)
        scored = ~rewards.isnan()
        counted = scored & (tokens > 0)  # A masked truncated row has no tokens left.
        self._check_penalty(penalty[counted])
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        # Centring again turns the rounding error that TRL leaves on tied rewards into an exact 0.
        advantages = centre_in_groups(advantages, scored, group_size)
        advantages = penalise(advantages, penalty, counted, group_size, self.beta)

        self._log_kl(rewards[counted], penalty[counted], tokens[counted])
        self._log_rows(advantages, penalty)
        return advantages.chunk(self.accelerator.num_processes)[self.accelerator.process_index]

    def _policy_logps(self, batch: dict[str, Any], rollout: _RolloutValues) -> Tensor:
        """The sampling policy's log-probs, from the very inputs that the reference was given."""
        if "old_per_token_logps" in batch:
            return batch["old_per_token_logps"]
        if rollout.scoring_inputs is None:
            raise _unsupported_trl("_get_per_token_logps_and_entropies")
        args, kwargs = rollout.scoring_inputs
        checkpointing = self.args.gradient_checkpointing_kwargs
        with torch.no_grad(), grpo_trainer.disable_gradient_checkpointing(self.model, checkpointing):
            return self._get_per_token_logps_and_entropies(self.model, *args, **kwargs)[0]

    def _total_rewards(self, rollout: _RolloutValues) -> Tensor:
        """`(B,)` over all processes; NaN where no function gave a score."""
        by_function = rollout.rewards_by_function
        if by_function is None:
            raise _unsupported_trl("_calculate_rewards")
        if by_function.isinf().any():
            row, index = by_function.isinf().nonzero()[0].tolist()
            raise RewardError(
                f"The reward {self.reward_func_names[index]!r} returned {by_function[row, index].item()} for "
                f"completion {row} of the batch. Return a finite number, or None for no score."
            )
        total = (by_function * self.reward_weights.to(by_function.device)).nansum(1)
        return total.masked_fill(by_function.isnan().all(1), torch.nan)

    def _check_penalty(self, penalty: Tensor) -> None:
        if not penalty.isfinite().all():
            raise RunError(
                f"The KL is not finite at step {self.state.global_step + 1}, so the weights were left alone. "
                "Go on from a checkpoint with a lower learning_rate or a higher beta."
            )
        untrained = self.model.training and self.state.global_step == 0
        if untrained and (penalty.abs() > _FIRST_KL_TOLERANCE).any():
            self._warn_once(
                "The KL is not 0 before the first update, so the reference differs from the starting model. "
                "Likely causes: disable_dropout=False, an adapter whose initialisation changes the base "
                "weights (such as PiSSA), or weights that were changed after the reference was made."
            )

    def _log_kl(self, rewards: Tensor, penalty: Tensor, tokens: Tensor) -> None:
        # With no rows these are NaN, which TRL leaves out of its averages.
        metrics = self._metrics["train" if self.model.training else "eval"]
        metrics["kl"].append((penalty.sum() / tokens.sum()).item())
        metrics["kl_per_completion"].append(penalty.mean().item())
        metrics["objective"].append((rewards - self.beta * penalty).mean().item())

    def _log_rows(self, advantages: Tensor, penalty: Tensor) -> None:
        """Puts the corrected advantages in place of those that TRL has just logged."""
        metrics = self._metrics["train" if self.model.training else "eval"]
        metrics["advantage_abs_mean"].append(advantages.abs().mean().item())
        logged = self._logs["advantages"]
        for _ in range(min(len(advantages), len(logged))):
            logged.pop()
        logged.extend(advantages.tolist())
        self._logs["extra"]["kl_per_completion"].extend(penalty.tolist())

    def _warn_once(self, message: str) -> None:
        if self.accelerator.is_main_process and message not in self._warnings_given:
            self._warnings_given.add(message)
            logger.warning(message)


def _check_trl() -> None:
    _require(trl.GRPOTrainer, _TRL_METHODS)
    _require(grpo_trainer, _TRL_FUNCTIONS)
    if not (version := trl.__version__).startswith("1.20."):
        logger.warning(f"tetherlm.trl overrides private methods, and TRL {version} is untested. {_FIX}")


def _require(owner: object, names: Iterable[str]) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise _unsupported_trl(name)


def _unsupported_trl(name: str) -> InputError:
    return InputError(f"tetherlm.trl needs TRL's {name}, which TRL {trl.__version__} lacks or skips. {_FIX}")
