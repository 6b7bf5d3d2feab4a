"""Held-out reward, sampled and greedy. It has its own random numbers, so it changes no training."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch

from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.world import World
from tetherlm.episodes.groups import SampledGroup, micro_batches, token_ids
from tetherlm.episodes.player import Draw, Sampler
from tetherlm.episodes.task import Task
from tetherlm.errors import InputError
from tetherlm.jobs.evaluate.statistics import Tally
from tetherlm.memory.costs import Demand
from tetherlm.memory.planner import Memory, Plan
from tetherlm.models.check import choose_route
from tetherlm.models.language_model import LanguageModel
from tetherlm.models.loading import load_for_use
from tetherlm.models.source import ModelSource
from tetherlm.ops.head import exact_kl
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import Prompt, PromptSet
from tetherlm.rewards.judge import Judge
from tetherlm.settings import EvalSettings

# A process samples and rewards this many completions at a time.
_ROWS = 256


def evaluate(settings: EvalSettings, judge: Judge, tokenizer: Any, progress: Progress) -> dict[str, Any]:
    world = World(choose_device(settings.device))
    source = ModelSource(settings.model, tokenizer, settings.trust_remote_code)
    reference_source = None if settings.reference is None else _reference_source(settings, source)
    task = Task(settings, judge, source)
    with ExitStack() as stack:
        prompts = stack.enter_context(closing(task.load(settings.prompts, progress)))
        progress("Loading the model")

        def loaded(which: ModelSource) -> LanguageModel:
            model = stack.enter_context(load_for_use(which, settings, world.device))
            choose_route(model, task.longest_prompt + settings.max_completion_length)
            return model

        model, reference = loaded(source), loaded(reference_source) if reference_source else None
        judge.prepare(str(world.device))
        size = settings.num_generations
        groups = min(len(prompts), max(1, _ROWS // size))
        demand = Demand(groups, size, task.longest_prompt, settings.max_completion_length)
        sampler = Sampler(task, model, stack.enter_context(Memory(model, {}, demand, world, settings.memory)))
        draw = Draw((settings.seed, "eval"), size, settings.temperature)
        return Evaluation(sampler, reference, prompts, world, progress).run(draw)


@dataclass
class Evaluation:
    sampler: Sampler
    reference: LanguageModel | None
    prompts: PromptSet
    world: World
    progress: Progress

    def run(self, draw: Draw) -> dict[str, Any]:
        sampled, greedy, kl = Tally(), Tally(), 0.0
        for tally, how in ((sampled, draw), (greedy, draw._replace(group_size=1, temperature=0.0))):
            for prompts in self._chunks(how.group_size):
                self.progress("Evaluating", sampled.prompts + greedy.prompts, 2 * len(self.prompts))
                for groups, share_kl in self.world.gather(
                    partial(self._sample, self.world.share(prompts), how)
                ):
                    tally.add(groups)
                    kl += share_kl
        return {
            "prompts": len(self.prompts),
            "num_generations": draw.group_size,
            "sampled": sampled.summary(),
            "greedy": greedy.summary(),
            "pass_at_k": sampled.pass_at_k(),
            "kl": kl / (len(self.prompts) * draw.group_size) if self.reference else None,
            "examples": sampled.examples,
        }

    def _chunks(self, group_size: int) -> Iterator[list[Prompt]]:
        prompts = iter(self.prompts)
        while chunk := list(islice(prompts, max(1, _ROWS // group_size) * self.world.size)):
            yield chunk

    def _sample(self, prompts: list[Prompt], draw: Draw) -> tuple[list[SampledGroup], float]:
        groups = self.sampler(prompts, draw).groups
        if not (self.reference and draw.temperature):
            return groups, 0.0
        return groups, self.sampler.memory.within("update", partial(self._kl, groups, draw.temperature))

    @torch.no_grad()
    def _kl(self, groups: list[SampledGroup], temperature: float, plan: Plan) -> float:
        """The sum, over every sampled position, of the exact KL between the two next-token distributions."""
        policy, reference, total = self.sampler.model, self.reference, 0.0
        assert reference
        rows = max(1, plan.head_tile // policy.config.vocab_size)
        for batch in (batch for batches in micro_batches(policy, groups, plan) for batch in batches):
            ours, theirs = policy.features(token_ids(batch)), reference.features(token_ids(batch))
            logits = [partial(_logits, *pair, temperature) for pair in ((policy, ours), (reference, theirs))]
            total += exact_kl(logits[0], logits[1], len(ours), rows).sum().item()
        return total


def _logits(model: LanguageModel, features: torch.Tensor, temperature: float, rows: slice) -> torch.Tensor:
    return model.logits(features[rows], temperature)


def _reference_source(settings: EvalSettings, source: ModelSource) -> ModelSource:
    tokenizer = None if isinstance(settings.reference, str) else source.tokenizer
    reference = ModelSource(settings.reference, tokenizer, settings.trust_remote_code)
    if (
        reference.vocab_size != source.vocab_size
        or reference.tokenizer.get_vocab() != source.tokenizer.get_vocab()
    ):
        raise InputError(
            f"The reference {reference.name!r} has another vocabulary than the model, so no KL joins them. "
            "Give the model that this one was tuned from."
        )
    return reference
