"""From `sft`'s settings to a job that is ready for its first step, or to a dry run."""

import math
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from tetherlm.chat.format import ChatFormat
from tetherlm.jobs.migrations import columns_for
from tetherlm.jobs.sft.examples import ExampleLoader
from tetherlm.jobs.sft.step import SftJob
from tetherlm.memory.plan import EPISODE_BYTES, GIVEN_TOKEN_BYTES, Workload
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.episode import Episode
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.examples import ExampleColumns
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import SftSettings
from tetherlm.trainer.loading import ModelSpec
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.loop import train
from tetherlm.training.run import Run, dry_run, open_run
from tetherlm.training.schedule import Schedule


def train_sft(
    given: SftSettings,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    source = model_source(given, tokenizer)
    settings = given.with_defaults(learning_rate=2e-4 if given.lora_r or source.is_adapter else 2e-5)
    with open_run("sft", given, source, progress) as run:
        chat = source.chat_format(settings, run.started)
        run.require_settings(settings, model=source.name)
        loader = ExampleLoader(settings, source, chat)
        with columns_for(run, chat, ExampleColumns) as columns:
            examples = loader.load(settings.examples, columns, run.stack, run.progress)
            run.require_same(examples_fingerprint=examples.rows.fingerprint)
        held_out = None
        if settings.eval_examples is not None:
            held_out = loader.load(settings.eval_examples, columns, run.stack, run.progress)
        schedule = Schedule.of(
            settings, settings.num_train_epochs, math.ceil(len(examples.rows) / settings.batch_size)
        )

        longest, size = loader.lengths.longest, min(settings.batch_size, len(examples.rows))
        workload = Workload(
            groups=math.ceil(size / run.world.size),
            group_size=1,
            prompt_length=1,
            completion_length=longest - 1,
            shared_prefix=min(loader.lengths.shared, longest - 1),
            samples=False,
            data_bytes=size * (EPISODE_BYTES + longest * GIVEN_TOKEN_BYTES),
        )
        tokens = _untrained_end_tokens(run, source, chat) if settings.lora_r else []
        trainer = run.open_trainer(ModelSpec(source, chat, run.world, workload, longest, lora_tokens=tokens))
        if settings.dry_run:
            first = next(iter(examples.rows))
            marked = "\n\n".join(
                _marked(episode, source.tokenizer) for episode in examples.episodes.read([first])
            )
            data = {"Examples": f"{len(examples.rows):,}, the longest of {longest:,} tokens"}
            title = f"The first example ({first.location}), with what is learned in [[ ]]"
            return dry_run(trainer, schedule.total_steps, data, {title: marked})
        eval_steps = (settings.eval_steps or schedule.total_steps) if held_out else None
        job = SftJob(trainer, schedule, eval_steps, examples, held_out, settings.batch_size, settings.seed)
        return train(run, job, callback)


def _untrained_end_tokens(run: Run, source: ModelSource, chat: ChatFormat) -> list[int]:
    """The template's end tokens that the model does not list. A base model has never learned to write them.

    An adapter on the layers alone cannot teach that, since their rows are like those of every unused token.
    """
    listed = source.loader.generation_config.eos_token_id
    listed = source.end_ids() if listed is None else [listed] if isinstance(listed, int) else listed
    tokens = [token for token in chat.turn_end_ids if token not in listed]
    if stored := (run.folder.record or {}).get("identity"):
        tokens = stored.get("lora_tokens", [])
    run.identity["lora_tokens"] = tokens
    return tokens


def _marked(episode: Episode, tokenizer: PreTrainedTokenizerBase) -> str:
    text = tokenizer.decode(episode.prompt_ids)
    marked = zip(episode.completion_ids, episode.mask, strict=True)
    for learned, pairs in groupby(marked, key=lambda pair: pair[1]):
        stretch = tokenizer.decode([token for token, _ in pairs])
        text += f"[[{stretch}]]" if learned else stretch
    return text
