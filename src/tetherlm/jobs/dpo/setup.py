"""From `dpo`'s settings to a job that is ready for its first step, or to a dry run."""

from dataclasses import replace
from functools import partial

from transformers import PreTrainedTokenizerBase

from tetherlm.chat.format import ChatFormat
from tetherlm.jobs.dpo.step import DpoJob
from tetherlm.jobs.supervised.examples import Replies
from tetherlm.jobs.supervised.setup import load_examples, marked
from tetherlm.ops.episode import Episode
from tetherlm.ops.tree import common_length
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.pairs import PairColumns
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import DpoSettings
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.loop import train
from tetherlm.training.run import dry_run, open_run


def train_dpo(
    given: DpoSettings,
    tokenizer: PreTrainedTokenizerBase | None,
    callback: Callback | None,
    progress: Progress,
) -> RunResult | DryRun:
    source = model_source(given, tokenizer)
    settings = given.with_defaults(learning_rate=1e-5 if given.lora_r or source.is_adapter else 1e-6)
    with open_run("dpo", given, source, progress) as run:
        chat = source.chat_format(settings, run.started)
        run.require_settings(settings, model=source.name)
        data = load_examples(run, settings, source, chat, PairColumns, partial(_encode_pair, chat))
        workload = data.spec.workload
        workload = workload._replace(group_size=2, keeps_reference=True, data_bytes=2 * workload.data_bytes)
        trainer = run.open_trainer(data.spec._replace(workload=workload))
        if settings.dry_run:
            first = next(iter(data.batches.rows))
            sides = zip(("chosen", "rejected"), data.episodes.read(first), strict=True)
            shown = {
                f"The first {side} reply ({first.location}), with what counts in [[ ]]": marked(one, chat)
                for side, one in sides
            }
            return dry_run(trainer, data.schedule.total_steps, {"Pairs": str(data)}, shown)
        return train(run, DpoJob(trainer, data.schedule, data.eval_steps, data, settings), callback)


def _encode_pair(chat: ChatFormat, pair: Prompt, limit: int | None) -> Replies | None:
    """The tokens that count are TRL's: all after the prompt, through whatever closes the last turn."""
    sides = []
    for name in ("chosen", "rejected"):
        example = replace(pair, columns=pair.columns | {"answer": pair.columns[name]})
        if (episodes := chat.episodes(example, limit, raw=bool(pair.columns.get("is_raw")))) is None:
            return None
        sides.append(episodes)
    # A token may span the prompt's end in only one side. Both must count from the same place.
    start = max(1, common_length(*(side[0].prompt_ids for side in sides)))
    is_templated = not pair.columns.get("is_raw") and chat.as_messages(chat.prompt_of(pair)) is not None
    for side in sides:
        prompt, moved = side[0].prompt_ids[:start], side[0].prompt_ids[start:]
        side[0] = Episode(prompt, moved + side[0].completion_ids, (True,) * len(moved) + side[0].mask)
        last, closing = side[-1], chat.closing_ids if is_templated else ()
        side[-1] = Episode(last.prompt_ids, last.completion_ids + closing, last.mask + (True,) * len(closing))
    return sides
