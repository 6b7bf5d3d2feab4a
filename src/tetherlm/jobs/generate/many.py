"""Completions for a set of prompts, in its order and a few at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

from transformers import PreTrainedTokenizerBase

from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.world import World
from tetherlm.episodes.groups import PlayedEpisode
from tetherlm.episodes.runner import Round
from tetherlm.jobs.evaluate.evaluation import ROWS
from tetherlm.jobs.opening import open_for_use
from tetherlm.jobs.task import Task
from tetherlm.jobs.user_code import UserCode
from tetherlm.memory.planner import Planner
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.rollout.engine import Engines
from tetherlm.settings import GenerateSettings, TaskOptions
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.job import Row


def generate_many(
    settings: GenerateSettings, tokenizer: PreTrainedTokenizerBase | None, progress: Progress
) -> Iterator[list[Row]]:
    """First yields no rows, once everything has been checked."""
    world, source = World(choose_device(settings.device)), model_source(settings, tokenizer)
    options = TaskOptions.model_construct(
        **{name: value for name, value in settings if name in TaskOptions.model_fields}
    )
    task, size = Task(options, UserCode.load(options), source), settings.num_generations
    with ExitStack() as stack:
        prompts = task.load(settings.prompts, stack, progress)
        progress("Loading the model")
        at_once = min(len(prompts), max(1, ROWS // size))
        workload = task.workload(at_once, size)
        engines = Engines(open_for_use(stack, source, settings, world.device, workload, task.longest_episode))
        planner = stack.enter_context(
            Planner(engines.model, (), workload, world, settings.memory, None, engines.release)
        )
        player, sampling = (
            task.player(engines, planner),
            replace(task.sampling(), top_k=settings.top_k, top_p=settings.top_p),
        )
        yield []
        remaining = iter(prompts)
        for done in range(0, len(prompts), at_once):
            progress("Generating", done, len(prompts))
            chunk = list(islice(remaining, at_once))
            with player.playing(chunk, Round((settings.seed, "generate"), size, sampling)) as played:
                yield [_row(chunk[index // size], one) for index, one in enumerate(played.episodes)]


def _row(prompt: Prompt, played: PlayedEpisode) -> Row:
    row = {
        "row": prompt.row,
        "prompt": prompt.prompt,
        "completion": played.text,
        "completion_ids": list(played.episode.completion_ids),
        "finished": played.finished,
        "logprob": sum(played.sampler_logps),
    }
    return row | {f"input_{name}" if name in row else name: value for name, value in prompt.columns.items()}
