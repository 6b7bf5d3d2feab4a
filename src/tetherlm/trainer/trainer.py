"""`Trainer`: sample, score, add gradients and step. Every job is a loop over these, and so is a user's."""

import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from tetherlm.distributed.world import join_world
from tetherlm.memory.plan import Plan, Workload
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.layers import remove_our_forwards
from tetherlm.ngram import NgramModel
from tetherlm.ops.tree import Ids
from tetherlm.rollout.sampler import Rollout
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.settings import ModelOptions, TrainerSettings, TrainingOptions
from tetherlm.settings.signatures import TrainerKeywords, init_signature_of
from tetherlm.trainer import saving
from tetherlm.trainer.checks import check_number
from tetherlm.trainer.loading import ModelSpec, load_trainable
from tetherlm.trainer.optimizer import AdamOptions, Optimizer
from tetherlm.trainer.policy import Policy
from tetherlm.trainer.resolve_model import model_source, reference_source
from tetherlm.trainer.runtime import tuned_process
from tetherlm.trainer.scoring import Groups, Loss, Scorer, Totals
from tetherlm.trainer.weight_sync import WeightSync

if TYPE_CHECKING:  # FSDP2 is slow to import.
    from tetherlm.trainer.sharded import ShardedModel

# A trainer is refused at once if it cannot train an episode with a prompt and a completion this long.
_FIRST_LENGTH = 32
# Between the processes of one trainer. Models are compared by their content.
_MAY_DIFFER = ("model", "reference", "chat_template_path", "device", "memory")


class Trainer(Policy):
    """A model, its reference and AdamW, for a training loop of your own.

    Under torchrun, every process makes the same calls in the same order, each with its own groups, which may
    be none. Gradients are summed over the processes, and an error in one is raised in all.
    """

    # Each process's totals of each call since the last step.
    pending: list[Totals]

    @init_signature_of(TrainerKeywords)
    def __init__(self, model: object, *, tokenizer: Any = None, **options: Any) -> None:
        """Loads `model` for training. One that you have loaded yourself is trained in place."""
        self._open_for_user(TrainerSettings.parse({"model": model, **options}), tokenizer, datetime.now())

    @classmethod
    def for_job(cls, spec: ModelSpec, options: TrainingOptions) -> Self:
        """For a job, which has found its models and knows its largest step."""
        trainer = cls.__new__(cls)
        trainer._open(spec, options, ExitStack())
        return trainer

    @classmethod
    def load(cls, folder: str | os.PathLike[str], **options: Any) -> Self:
        """The trainer that `save` wrote, ready to go on as if it had never stopped.

        Args:
            folder: What was given to `save`.
            **options: Those that may differ on another machine, such as `device`, `memory` and `shard`.
        """
        saved = saving.SavedTrainer(folder, options)
        trainer = cls.__new__(cls)
        trainer._open_for_user(saved.settings, saved.tokenizer, saved.started)
        with trainer._closed_on_failure():
            saved.restore(trainer)
        return trainer

    def forward_backward(
        self,
        groups: Groups,
        loss: Loss,
        *,
        temperature: float = 1.0,
        no_grad: Collection[int] = (),
        exact_kl: bool = False,
    ) -> float:
        """Adds the gradient of the groups' summed losses to what is there, and returns that sum.

        A call that fails adds nothing. Under torchrun the sum is over all processes.

        Args:
            groups: Lists of episodes that a loss must see together.
            loss: Called as `loss(index, logprobs)` for each group, in any order, and again if memory runs
                out. `logprobs` is what `Trainer.logprobs` gives for that group, but differentiable. It
                returns a scalar tensor, or 0 to leave the group out.
            temperature: The softmax's temperature. Give the one that the episodes were sampled at.
            no_grad: The indices of groups whose gradient is known to be 0. They get no backward pass.
            exact_kl: In place of each token's log-prob, give the loss KL(model || reference) over the whole
                vocabulary at its position, as `distill` does.
        """

        def noting_failure(index: int, logprobs: list[Tensor]) -> Tensor | float:
            try:
                return loss(index, logprobs)
            except Exception as error:
                error.add_note(f"The loss raised this for group {index}. The call has added no gradient.")
                self.world.end_turn()
                raise

        def backward(plan: Plan) -> Totals:
            scorer = Scorer(self.model, self.reference, groups, temperature, plan, exact_kl)
            return scorer.backward(noting_failure, no_grad)

        with self._user_call():
            groups = self._planned(groups, self.spec.source, temperature, bool(self.pending), exact_kl)
            return self.accumulate(backward)

    def accumulate(self, backward: Callable[[Plan], Totals]) -> float:
        """Runs `backward` in every process, wholly or not at all, and returns the total loss."""
        gradient = self.optimizer.gradient
        earlier = gradient.to("cpu", copy=True) if self.pending else None
        is_retry = False

        def undo() -> None:
            if earlier is None:
                gradient.zero_()
            else:
                gradient.copy_(earlier)

        def attempt(plan: Plan) -> Totals:
            nonlocal is_retry
            if is_retry:
                undo()
            is_retry = True
            self.optimizer.attach_gradient()
            with torch.enable_grad():
                return backward(plan)

        try:
            totals = self.world.gather(lambda: self.planner.within("update", attempt))
        except BaseException:
            undo()
            raise
        self.pending += totals
        return math.fsum(one.loss for one in totals)

    def optim_step(self, learning_rate: float) -> dict[str, float]:
        """Clips the gradient, takes one step of AdamW, and clears it. With none, nothing moves.

        Returns `grad_norm`, from before clipping, and `learning_rate`. Of the calls of `forward_backward`
        since the last step, it returns their `loss`, their `computed_tokens` (shared prefixes count once),
        and the policy's `entropy` per marked token.

        Args:
            learning_rate: For this step.
        """
        with self._user_call():
            check_number("learning_rate", learning_rate)
            totals, self.pending, norm = self.pending, [], 0.0
            try:
                if totals:
                    norm = self.optimizer.clip_gradient()
                    self.optimizer.step(float(learning_rate))
            finally:
                self.optimizer.gradient.zero_()
        loss, computed, entropy, marked = map(sum, zip(Totals(), *totals, strict=True))
        metrics = {
            "loss": loss,
            "grad_norm": norm,
            "learning_rate": float(learning_rate),
            "computed_tokens": computed,
        }
        return metrics | ({"entropy": entropy / marked} if marked else {})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes all that `Trainer.load` needs. An earlier save there is replaced, wholly or not at all.

        Args:
            folder: A new or empty folder, or one that `save` wrote. It also serves as a model.
        """
        with self._user_call():
            saving.save_trainer(self, folder)

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Writes a stock model, or with LoRA an adapter, with its tokenizer.

        Args:
            folder: A new or empty folder, or one with a model of the same kind. Other files there stay.
        """
        with self._user_call():
            saving.save_stock_model(self, folder)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """A server gets the current weights here, and keeps them until this is entered after a step."""
        if self.server:
            self.server.update()
        with nullcontext() if self.server else super().sampling():
            yield

    def begin_rollout(
        self, prompts: Sequence[Ids], group_size: int, params: SamplingParams, episodes: int = 0
    ) -> Rollout:
        if self.server is None:
            return super().begin_rollout(prompts, group_size, params, episodes)
        return self.server.sampler.begin(params)

    def _open_for_user(self, settings: TrainerSettings, tokenizer: Any, started: datetime) -> None:
        source, trust = model_source(settings, tokenizer), settings.trust_remote_code
        source.limit = min(filter(None, (source.limit, settings.max_length)), default=None)
        named = None if isinstance(settings.reference, bool) else settings.reference
        reference = reference_source(named, source, trust, 0)
        copies_start = reference is None and settings.reference is not False
        workload = Workload(1, 1, _FIRST_LENGTH, _FIRST_LENGTH, keeps_reference=copies_start, samples=False)
        self.started, chat = started, source.chat_format(settings, started)
        with ExitStack() as stack:
            stack.enter_context(tuned_process())
            world = stack.enter_context(join_world(settings.device))
            spec = ModelSpec(
                source, chat, world, workload, source.limit or sys.maxsize, reference, open_ended=True
            )
            self._open(spec, settings, stack.pop_all())
        own = {name: one for name, one in settings if name not in _MAY_DIFFER}
        with self._closed_on_failure():
            world.require_same(
                self.identity | own, "Give each the same options and model, also the same seed."
            )

    @torch.inference_mode(False)
    def _load(self, options: ModelOptions) -> None:
        assert isinstance(options, TrainingOptions)
        self.options = options
        self.pending = []
        spec, shards = self.spec, options.shard and self.world.size > 1
        self._load_reference(options)
        # What a run that resumes, or a trainer that is loaded, must find unchanged.
        self.identity: dict[str, object] = {"reference_fingerprint": None}
        if spec.reference and self.reference:
            role = spec.reference_role
            self.identity[f"{role}_fingerprint"] = spec.reference.fingerprint(self.reference.module)
            self.identity |= spec.reference.identity(role)
            self.reference = self._sharded(self.reference, {}, {}) if shards else self.reference
        whole, masters, self.start, fingerprint, stored = load_trainable(self._stack, spec, options)
        self.identity |= {"model_fingerprint": fingerprint, **spec.source.identity()}
        self._plan_memory(whole, options, masters, shards)

        if spec.workload.keeps_reference:
            self.reference = (
                self._sharded(whole, {}, stored, takes_weights=False) if shards else whole.frozen_copy()
            )
            self._stack.callback(remove_our_forwards, self.reference.module)
        betas, is_ngram = (options.adam_beta1, options.adam_beta2), isinstance(whole.stock, NgramModel)
        adam = AdamOptions(options.max_grad_norm, options.weight_decay, betas, options.adam_epsilon, is_ngram)
        self.optimizer: Optimizer
        if shards:
            from tetherlm.trainer.sharded import ShardedOptimizer

            self.model = self._sharded(whole, masters, stored)
            self.optimizer = ShardedOptimizer(self.model, self.world, adam)
        else:
            self.optimizer = Optimizer(dict(whole.module.named_parameters()), masters, self.world, adam)
        self._stack.enter_context(closing(self.optimizer))
        self.server = WeightSync(self, spec.server) if spec.server else None
        if self.server:
            self._stack.callback(self.server.close)

    def _sharded(
        self,
        whole: LanguageModel,
        masters: dict[str, Tensor],
        stored: Mapping[str, Tensor],
        takes_weights: bool = True,
    ) -> "ShardedModel":
        from tetherlm.trainer.sharded import ShardedModel

        model = ShardedModel(whole, masters, stored, self.world, takes_weights)
        self._stack.callback(remove_our_forwards, model.module)
        return model
