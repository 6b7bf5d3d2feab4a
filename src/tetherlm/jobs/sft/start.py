"""From `sft`'s settings to a job that is ready for its first step, or to a dry run."""

import math
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from tetherlm.chat.sft_encoder import SftEncoder
from tetherlm.jobs.opening import open_for_training
from tetherlm.jobs.sft.examples import ExampleLoader
from tetherlm.jobs.sft.job import SftJob
from tetherlm.jobs.training import checked_settings, make_learner, opened_run, plan_memory, steps_for, train
from tetherlm.memory.plan import EPISODE_BYTES, GIVEN_TOKEN_BYTES, Workload
from tetherlm.ops.episode import Episode
from tetherlm.progress import Callback, Progress
from tetherlm.settings import SftSettings
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.result import DryRun, RunResult


def train_sft(
    given: SftSettings,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    source = model_source(given, tokenizer)
    settings = given.with_defaults(learning_rate=2e-4 if given.lora_r or source.is_adapter else 2e-5)
    with opened_run("sft", settings, source, progress) as run:
        encoder = source.chat_format(settings, run.started)
        end_ids = encoder.end_ids
        lessons = SftEncoder(encoder)
        described = checked_settings(run, given, settings, model=source.name)
        loader = ExampleLoader(settings, source, lessons)
        examples = loader.load(settings.examples, run.stack, run.progress)
        run.require_same(examples_fingerprint=examples.fingerprint)
        held_out = (
            None
            if settings.eval_examples is None
            else loader.load(settings.eval_examples, run.stack, run.progress)
        )
        total_steps = steps_for(
            settings, settings.num_train_epochs, math.ceil(len(examples) / settings.batch_size)
        )

        longest, size = loader.lengths.longest, min(settings.batch_size, len(examples))
        workload = Workload(
            math.ceil(size / run.world.size),
            1,
            1,
            longest - 1,
            min(loader.lengths.shared, longest - 1),
            samples=False,
            data_bytes=size * (EPISODE_BYTES + longest * GIVEN_TOKEN_BYTES),
        )
        trainable = open_for_training(run, source, settings, workload, longest)
        planner = plan_memory(run, trainable, workload, settings.memory)
        if settings.dry_run:
            first = next(iter(examples))
            marked = (_marked(episode, source.tokenizer) for episode in lessons.episodes(first) or ())
            return DryRun(
                {
                    "Examples": f"{len(examples):,}, the longest of {longest:,} tokens",
                    "Steps": f"{total_steps:,}",
                    "Path": str(trainable.model.route),
                    "Memory": str(planner),
                    f"The first example ({first.location}), with what is learned in [[ ]]": "\n\n".join(
                        marked
                    ),
                }
            )
        if earlier := run.earlier_result(total_steps):
            return earlier

        learner = make_learner(run, trainable, planner, settings, total_steps)
        eval_steps = (settings.eval_steps or total_steps) if held_out else None
        job = SftJob(learner, lessons, examples, held_out, settings.batch_size, settings.seed, eval_steps)
        return train(run, job, source, trainable, settings, described, callback, end_ids)


def _marked(episode: Episode, tokenizer: PreTrainedTokenizerBase) -> str:
    text = tokenizer.decode(episode.prompt_ids)
    for learned, pairs in groupby(
        zip(episode.completion_ids, episode.mask, strict=True), key=lambda pair: pair[1]
    ):
        stretch = tokenizer.decode([token for token, _ in pairs])
        text += f"[[{stretch}]]" if learned else stretch
    return text
