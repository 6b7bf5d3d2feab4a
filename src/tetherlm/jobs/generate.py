"""`tetherlm generate`: completions of one prompt, or of each of a set."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

from transformers import PreTrainedTokenizerBase

from tetherlm.chat.format import ChatFormat
from tetherlm.chat.messages import ChatPrompt
from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.world import World, join_world
from tetherlm.episodes.checking import PromptLimits
from tetherlm.episodes.runner import EpisodeRunner, RolloutOptions, in_rollouts, prompts_per_rollout
from tetherlm.episodes.task import Task
from tetherlm.episodes.trajectory import Trajectory
from tetherlm.episodes.user_code import UserCode
from tetherlm.errors import InputError
from tetherlm.memory.plan import EPISODE_BYTES, SAMPLED_TOKEN_BYTES, Workload
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.sampling import sample_key
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import Prompt, PromptSet
from tetherlm.readers.messages import Message
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.runs.output_file import opened_output
from tetherlm.settings import GenerateSettings, TaskOptions
from tetherlm.text import listed
from tetherlm.trainer.loading import ModelSpec
from tetherlm.trainer.policy import Policy
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.job import Row

log = logging.getLogger(__name__)

_MOST_AT_ONCE = 64


def generate(
    settings: GenerateSettings, tokenizer: PreTrainedTokenizerBase | None, progress: Progress
) -> list[Row]:
    """The completions, unless they go to `output`. That file is not touched until the checks have passed."""
    source = model_source(settings, tokenizer)
    with ExitStack() as stack:
        if settings.prompts is None:
            chunks = iter([_of_one_prompt(settings, source, progress)])
        else:
            chunks = _of_many_prompts(settings, source, stack, progress)
        if settings.output is None:
            return list(chain.from_iterable(chunks))
        with opened_output(settings.output if os.environ.get("RANK", "0") == "0" else None) as write:
            for rows in chunks:
                write(rows)
    log.info("The completions are in %s.", settings.output)
    return []


def _of_many_prompts(
    settings: GenerateSettings, source: ModelSource, stack: ExitStack, progress: Progress
) -> Iterator[list[Row]]:
    """Checks the prompts and loads the model now, and samples as the result is read."""
    world, size = stack.enter_context(join_world(settings.device)), settings.num_generations
    options = TaskOptions.of(settings)
    task = Task(options, UserCode.load(options, stack), source)
    prompts = task.load(settings.prompts, stack, progress)
    world.require_same({"prompts": prompts.fingerprint})
    progress("Loading the model")
    spec = task.model_spec(world, min(len(prompts), prompts_per_rollout(size, world)), size)
    runner = EpisodeRunner(stack.enter_context(Policy(spec, settings)), task)
    params = replace(task.params, top_k=settings.top_k, top_p=settings.top_p)
    return _sampled(runner, prompts, RolloutOptions((settings.seed, "generate"), size, params), progress)


def _sampled(
    runner: EpisodeRunner, prompts: PromptSet, options: RolloutOptions, progress: Progress
) -> Iterator[list[Row]]:
    world, done = runner.policy.world, 0
    for some in in_rollouts(prompts, options.num_generations, world):
        progress("Generating", done, len(prompts))
        shares = world.gather(partial(runner.run, world.share(some), options))
        pairs = zip(some, (group for share in shares for group in share.groups), strict=True)
        yield [_row(prompt, trajectory) for prompt, group in pairs for trajectory in group.trajectories]
        done += len(some)


def _row(prompt: Prompt, trajectory: Trajectory) -> Row:
    row = {"row": prompt.row, "prompt": prompt.prompt, **_completion(trajectory)}
    return row | {f"input_{name}" if name in row else name: value for name, value in prompt.columns.items()}


def _completion(trajectory: Trajectory) -> Row:
    return {
        "completion": trajectory.text,
        "completion_ids": trajectory.completion_ids,
        "finished": trajectory.finished,
        "logprob": sum(trajectory.sampler_logprobs),
    }


def _of_one_prompt(settings: GenerateSettings, source: ModelSource, progress: Progress) -> list[Row]:
    """A process does this alone, even under torchrun."""
    world, chat = (
        World(choose_device(settings.device, int(os.environ.get("LOCAL_RANK", 0)))),
        source.chat_format(settings),
    )
    prompt = tuple(_encode(settings.prompt, chat, source))
    length, count = settings.max_completion_length, settings.num_generations
    if source.limit and "max_completion_length" not in settings.model_fields_set:
        length = max(1, min(length, source.limit - len(prompt)))
    if problem := PromptLimits(source.limit, source.vocab_size, length).problem(prompt):
        raise InputError(problem[0].upper() + problem[1:])

    progress("Generating")
    data_bytes = count * (EPISODE_BYTES + length * SAMPLED_TOKEN_BYTES)
    workload = Workload(1, min(_MOST_AT_ONCE, count), len(prompt), length, data_bytes=data_bytes)
    params = SamplingParams(length, chat.end_ids, settings.temperature, settings.top_k, settings.top_p)
    with Policy(
        ModelSpec(source, chat, world, workload, len(prompt) + length, compiles=False), settings
    ) as policy:
        keys = [sample_key(settings.seed, "generate", place) for place in range(count)]
        generations = policy.complete([prompt] * count, keys, count, params)
    return [
        _completion(Trajectory([one.episode], chat.codec.decode(one.ids), one.stop != "length"))
        for one in generations
    ]


def _encode(prompt: str | list[Message], chat: ChatFormat, source: ModelSource) -> list[int]:
    tokenizer = source.tokenizer
    is_messages = isinstance(prompt, list) and all(isinstance(one, dict) and "role" in one for one in prompt)
    if not (isinstance(prompt, str) or (prompt and is_messages)):
        raise InputError(f"prompt is a {type(prompt).__name__}. Give one text, or one list of messages.")
    if isinstance(prompt, str) and any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("The prompt is not valid UTF-8. Check the terminal's encoding.")
    ids = chat.encode([ChatPrompt(prompt, "The prompt")])[0]
    unknown = getattr(source.config, "unknown_id", None)
    if isinstance(prompt, str) and unknown in ids:
        encoded = tokenizer(prompt, return_offsets_mapping=True)
        spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
        words = dict.fromkeys(prompt[start:end] for token, (start, end) in spans if token == unknown)
        log.warning("The model does not know %s.", listed(list(words)))
    # With no prompt, a text starts as a document does.
    starts = (token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None)
    return ids or list(starts)[:1]
