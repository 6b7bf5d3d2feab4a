"""The set-up that `sft` and `dpo` share: the examples, and the steps and memory that they call for."""

import math
from dataclasses import dataclass
from itertools import groupby

from tetherlm.chat.format import ChatFormat
from tetherlm.jobs.migrations import columns_for
from tetherlm.jobs.supervised.examples import Encode, EpisodeFile, ExampleLoader, Examples, Replies
from tetherlm.memory.plan import EPISODE_BYTES, GIVEN_TOKEN_BYTES, Workload
from tetherlm.models.io.source import ModelSource
from tetherlm.ops.episode import Episode
from tetherlm.prompts.batches import Batches
from tetherlm.prompts.columns import Columns
from tetherlm.settings import ExampleOptions
from tetherlm.trainer.loading import ModelSpec
from tetherlm.training.run import Run
from tetherlm.training.schedule import Schedule


@dataclass(frozen=True)
class ExampleData:
    """`spec` plans for one reply to each example."""

    batches: Batches
    episodes: EpisodeFile
    held_out: Examples | None
    schedule: Schedule
    eval_steps: int | None
    spec: ModelSpec

    def batch(self, number: int) -> list[Replies]:
        return list(map(self.episodes.read, self.batches.batch(number)))

    def __str__(self) -> str:
        return f"{len(self.batches.rows):,}, the longest of {self.spec.max_length:,} tokens"


def load_examples(
    run: Run,
    settings: ExampleOptions,
    source: ModelSource,
    chat: ChatFormat,
    layout: type[Columns],
    encode: Encode,
) -> ExampleData:
    loader = ExampleLoader(settings, source, encode)
    with columns_for(run, chat, layout) as columns:
        examples = loader.load(settings.examples, columns, run.stack, run.progress)
        run.require_same(examples_fingerprint=examples.rows.fingerprint)
    held_out = None
    if settings.eval_examples is not None:
        held_out = loader.load(settings.eval_examples, columns, run.stack, run.progress)
        run.scoring["prompts_fingerprint"] = held_out.rows.fingerprint
    batches, longest = Batches(examples.rows, settings.batch_size, settings.seed), loader.lengths.longest
    schedule = Schedule.of(settings, settings.num_train_epochs, batches.per_epoch)
    workload = Workload(
        groups=math.ceil(batches.largest / run.world.size),
        group_size=1,
        prompt_length=1,
        completion_length=longest - 1,
        shared_prefix=min(loader.lengths.shared, longest - 1),
        samples=False,
        data_bytes=batches.largest * (EPISODE_BYTES + longest * GIVEN_TOKEN_BYTES),
    )
    eval_steps = (settings.eval_steps or schedule.total_steps) if held_out else None
    spec = ModelSpec(source, chat, run.world, workload, longest)
    return ExampleData(batches, examples.episodes, held_out, schedule, eval_steps, spec)


def marked(episodes: list[Episode], chat: ChatFormat) -> str:
    """Their text for a dry run, with the tokens that count in [[ ]]."""
    decode, texts = chat.codec.tokenizer.decode, []
    for episode in episodes:
        text = decode(episode.prompt_ids)
        tokens = zip(episode.completion_ids, episode.mask, strict=True)
        for counts, pairs in groupby(tokens, key=lambda pair: pair[1]):
            stretch = decode([token for token, _ in pairs])
            text += f"[[{stretch}]]" if counts else stretch
        texts.append(text)
    return "\n\n".join(texts)
