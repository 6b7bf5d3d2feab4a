"""Prompts to rewarded completions."""

import time
from typing import NamedTuple

from tetherlm.episodes.groups import Sample, SampledGroup
from tetherlm.episodes.task import Task
from tetherlm.memory.planner import Memory
from tetherlm.models.language_model import LanguageModel
from tetherlm.ops.sampling import sample_key
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rewards.judge import RewardBatch
from tetherlm.rollout.engine import Engine
from tetherlm.rollout.request import Request, Sampling


class Draw(NamedTuple):
    """What to sample. A sample's random numbers follow from `stream`, its row and its place in the group."""

    stream: tuple[int | str, ...]
    group_size: int
    temperature: float
    # For rewards that read `trainer_state`.
    steps_done: int = 0
    total_steps: int = 0


class Rollout(NamedTuple):
    groups: list[SampledGroup]
    logged_by_rewards: dict[str, float]
    rollout_seconds: float
    reward_seconds: float


class Sampler:
    def __init__(self, task: Task, model: LanguageModel, memory: Memory) -> None:
        self.task, self.model, self.memory = task, model, memory
        self._engine = Engine(model, task.longest_prompt)
        memory.release_cache = self._engine.release
        self._end_ids = tuple(model.end_ids(task.source.tokenizer))

    def __call__(self, prompts: list[Prompt], draw: Draw) -> Rollout:
        if not prompts:
            return Rollout([], {}, 0.0, 0.0)
        task, size, started = self.task, draw.group_size, time.perf_counter()
        requests = [
            Request(ids, [sample_key(*draw.stream, prompt.row, index) for index in range(size)])
            for prompt, ids in zip(prompts, task.encode(prompts), strict=True)
        ]
        sampling = Sampling(task.options.max_completion_length, self._end_ids, draw.temperature)
        sampled = self.memory.within(
            "rollout",
            lambda plan: self._engine.sample(
                requests, sampling, self.memory.rows_at_once(size), plan.micro_batch_tokens
            ),
        )
        completions = [completion for group in sampled for completion in group]
        owners = [prompt for prompt in prompts for _ in range(size)]
        texts = task.source.tokenizer.batch_decode([one.ids for one in completions], skip_special_tokens=True)
        sampled_at = time.perf_counter()

        batch = RewardBatch(
            [owner.prompt for owner in owners],
            texts,
            [one.ids for one in completions],
            [one.finished for one in completions],
            [owner.columns for owner in owners],
            [owner.location for owner in owners],
            draw.steps_done,
            draw.total_steps,
        )
        scores = task.score(batch, sample_key("rewards", *draw.stream, prompts[0].row))
        samples = [
            Sample(
                *completion,
                texts[index],
                scores.total[index],
                {name: values[index] for name, values in scores.by_function.items()},
                {name: values[index] for name, values in scores.extras.items()},
            )
            for index, completion in enumerate(completions)
        ]
        groups = [
            SampledGroup(
                prompt.row, prompt.prompt, request.prompt, samples[index * size : (index + 1) * size]
            )
            for index, (prompt, request) in enumerate(zip(prompts, requests, strict=True))
        ]
        return Rollout(groups, scores.metrics, sampled_at - started, time.perf_counter() - sampled_at)
