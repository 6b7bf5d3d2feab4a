"""From `sft`'s settings to a job that is ready for its first step, or to a dry run."""

from functools import partial

from transformers import PreTrainedTokenizerBase

from tetherlm.chat.format import ChatFormat
from tetherlm.jobs.sft.step import SftJob
from tetherlm.jobs.supervised.examples import Replies
from tetherlm.jobs.supervised.setup import load_examples, marked
from tetherlm.models.io.source import ModelSource
from tetherlm.progress import Callback, Progress
from tetherlm.prompts.examples import ExampleColumns
from tetherlm.prompts.prompt_set import Prompt
from tetherlm.runs.result import DryRun, RunResult
from tetherlm.settings import SftSettings
from tetherlm.trainer.resolve_model import model_source
from tetherlm.training.loop import train
from tetherlm.training.run import Run, dry_run, open_run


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
        data = load_examples(run, settings, source, chat, ExampleColumns, partial(_encode, chat))
        tokens = _untrained_end_tokens(run, source, chat) if settings.lora_r else []
        trainer = run.open_trainer(data.spec._replace(lora_tokens=tokens))
        if settings.dry_run:
            first = next(iter(data.batches.rows))
            title = f"The first example ({first.location}), with what is learned in [[ ]]"
            shown = {title: marked(data.episodes.read(first)[0], chat)}
            return dry_run(trainer, data.schedule.total_steps, {"Examples": str(data)}, shown)
        return train(run, SftJob(trainer, data.schedule, data.eval_steps, data), callback)


def _encode(chat: ChatFormat, example: Prompt, limit: int | None) -> Replies | None:
    episodes = chat.episodes(example, limit)
    return None if episodes is None else [episodes]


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
