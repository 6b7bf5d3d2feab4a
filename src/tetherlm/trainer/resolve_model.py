"""Wherever a model is named, a run's folder or one of its checkpoints will do."""

import logging
from functools import partial
from pathlib import Path
from typing import Literal

from torch import nn
from transformers import AutoConfig, PreTrainedTokenizerBase

from tetherlm.errors import InputError
from tetherlm.files import expand_home
from tetherlm.models.io.adapters import Lora, without_peft
from tetherlm.models.io.loaders import (
    FromCheckpoint,
    InMemory,
    LoadOptions,
    ModelLoader,
    Pretrained,
    RandomInit,
)
from tetherlm.models.io.repository import Repository, is_missing_folder
from tetherlm.models.io.source import ModelSource
from tetherlm.runs import checkpoints, record
from tetherlm.runs.checkpoints import START
from tetherlm.settings import ModelOptions
from tetherlm.trainer.state_files import trained_weights

log = logging.getLogger(__name__)


def model_source(options: ModelOptions, tokenizer: PreTrainedTokenizerBase | None = None) -> ModelSource:
    trust = options.trust_remote_code
    return ModelSource(
        located(options.model, trust), tokenizer, trust, getattr(options, "chat_template_path", None)
    )


def reference_source(
    reference: object,
    source: ModelSource,
    trust_remote_code: bool,
    longest: int,
    role: Literal["reference", "teacher"] = "reference",
) -> ModelSource | None:
    """The `reference`, if one is given. It is refused if it cannot score what `source` samples."""
    if reference is None:
        return None
    if isinstance(source.loader, InMemory) and reference is source.loader.module:
        fix = "Give another model" if role == "teacher" else "Drop it: the start is the default"
        raise InputError(f"{role} is the very model that is trained. {fix}.")
    is_loaded = not isinstance(reference, str)
    tokenizer = source.tokenizer if is_loaded else None
    found = ModelSource(located(reference, trust_remote_code), tokenizer, trust_remote_code)
    vocabulary = source.tokenizer.get_vocab()
    # A family's models may pad their tables differently. A loaded one has no tokenizer to show that.
    if found.tokenizer.get_vocab() != vocabulary or (is_loaded and found.vocab_size != source.vocab_size):
        raise InputError(
            f"The {role} {found.name!r} has another vocabulary than the model, so no KL joins them. "
            "Give a model with the same tokenizer."
            + " If only its padding differs, give its folder."
            * is_loaded
        )
    # A reference scores the very ids that were sampled, and a teacher only the tokenizer's.
    needed = min(source.vocab_size, max(vocabulary.values()) + 1) if role == "teacher" else source.vocab_size
    if found.vocab_size < needed:
        raise InputError(
            f"The {role} {found.name!r} has {found.vocab_size:,} embeddings, and the model "
            f"can sample {needed:,}. Resize them to that, and save it again."
        )
    if found.limit and longest > found.limit:
        raise InputError(
            f"The {role} {found.name!r} takes {found.limit:,} tokens, and an episode may have "
            f"{longest:,}. Lower --max-completion-length, or shorten the prompts."
        )
    return found


def located(model: object, trust_remote_code: bool) -> object:
    """What `ModelSource` takes."""
    if not isinstance(model, str) or not model:
        return model
    folder = expand_home(model).resolve()
    if (folder / checkpoints.MANIFEST).is_file():
        return _checkpointed(checkpoints.verified(folder).path, trust_remote_code)
    if not (folder / record.NAME).is_file() or (folder / "config.json").exists():
        return model
    if (record.read(folder) or {}).get("status") == "finished" and (folder / "model").is_dir():
        return str(folder / "model")
    if not (checkpoint := checkpoints.latest(folder)):
        raise InputError(
            f"{model!r} is a run's folder, but has no model and no checkpoint yet. Let it run first."
        )
    log.info("The run in %s has not finished. Its checkpoint of step %d is used.", model, checkpoint.step)
    return _checkpointed(checkpoint.path, trust_remote_code)


def stored_start(
    source: ModelSource, module: nn.Module, lora: Lora, loading: LoadOptions
) -> dict[str, object]:
    """What a checkpoint needs, beside its trained weights, to be a model."""
    loader = source.loader
    if isinstance(loader, FromCheckpoint):
        lora, loading, loader = loader.lora, loader.start_options, loader.start
    stock = without_peft(module)
    is_whole = stock is module and all(
        one.requires_grad for one in module.state_dict(keep_vars=True).values()
    )
    is_named = isinstance(loader, Pretrained) or (
        loader.repositories and not isinstance(loader, RandomInit) and loader.adapter_rank is None
    )
    named = loader.name if is_named and not is_whole else None
    return {
        "model": named,
        # What the caller did to the frozen weights in memory is in no file.
        "only_resumes": isinstance(loader, InMemory)
        and not is_whole
        and (loader.adapter_rank is not None or loader.is_resized),
        "fingerprint": loader.base_fingerprint if named else None,
        "lora_r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_target_modules": lora.targets,
        "lora_tokens": list(lora.tokens),
        "load_in_4bit": loading.four_bit or loader.four_bit,
        "causal_class": loading.causal_class,
    }


def _checkpointed(folder: Path, trust: bool) -> ModelLoader:
    start, side_folder = checkpoints.read_start(folder)
    side_files: tuple[Repository, ...] = (Repository(str(side_folder)),) if side_folder else ()
    if start.get("only_resumes"):
        raise InputError(
            f"{folder} started from a loaded model that had an adapter or was resized, so it can only resume "
            "its run. Use the run's model/ or best/."
        )
    lora = Lora(start["lora_r"], start["lora_alpha"], start["lora_target_modules"])
    lora = lora._replace(tokens=start.get("lora_tokens", ()))
    loading = LoadOptions(None, four_bit=start.get("load_in_4bit", False), causal_class=start["causal_class"])
    loader: ModelLoader
    if start["model"] is None:
        with side_files[0].explained():
            config = AutoConfig.from_pretrained(side_files[0].name, trust_remote_code=trust)
        loader = RandomInit(str(folder), config, None, side_files, trust)
    else:
        fix = f"Put that model back, or name another copy of it in {folder / START}."
        if is_missing_folder(start["model"]):
            raise InputError(f"{folder} needs the model that it started from, {start['model']!r}. {fix}")
        loader = Pretrained(start["model"], trust)
        if start.get("fingerprint") and start["fingerprint"] != loader.base_fingerprint:
            raise InputError(f"{start['model']!r} has changed since {folder} started from it. {fix}")
    return FromCheckpoint(folder, side_files, loader, lora, loading, partial(trained_weights, folder))
