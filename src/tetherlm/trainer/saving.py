"""What a trainer writes: a checkpoint's files, a stock model, and all that `Trainer.load` needs."""

import json
import os
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from tetherlm import files
from tetherlm.errors import InputError, RunError
from tetherlm.memory.plan import Workload
from tetherlm.models.io import architecture
from tetherlm.models.io.adapters import without_peft
from tetherlm.models.io.loaders import FromCheckpoint, InMemory, RandomInit
from tetherlm.models.io.saving import AuxiliaryFiles, no_progress_bars, save_model
from tetherlm.models.io.source import ModelSource
from tetherlm.ngram import NgramConfig
from tetherlm.report.model_card import SavedModel, model_card, training_sections
from tetherlm.runs import changes, checkpoints, model_folders, strict_json
from tetherlm.settings import TrainerSettings
from tetherlm.trainer.scoring import Totals

if TYPE_CHECKING:
    from tetherlm.trainer.trainer import Trainer

# Fills the folder that it is given. Every process makes one, and the first calls its own.
Writer = Callable[[Path], None]
# The folders of a saved trainer for models that the caller had loaded, which no name would find again.
_COPIES = {"model": "copy-of-model", "reference": "copy-of-reference"}
_GRADIENT = "gradient-00001.safetensors"


def side_files(trainer: "Trainer") -> AuxiliaryFiles:
    is_adapter = trainer.model.module is not trainer.model.stock
    return trainer.spec.source.files_to_save(trainer.chat.end_ids, is_adapter, trainer.options.load_in_4bit)


def model_writer(trainer: "Trainer", side: AuxiliaryFiles) -> Writer:
    module, masters = trainer.model.to_save(side, trainer.optimizer.masters)
    return partial(
        save_model,
        module=module,
        files=side,
        dtype=getattr(torch, trainer.options.save_dtype),
        masters=masters,
    )


def described_model(source: ModelSource, is_adapter: bool, causal_class: bool = False) -> SavedModel:
    """For the card of a model that is trained or merged from `source`."""
    loader = source.loader.start if isinstance(source.loader, FromCheckpoint) else source.loader
    is_new = isinstance(source.loader, RandomInit)
    named = (
        source.name
        if isinstance(loader, RandomInit) or not loader.repositories
        else loader.repositories[-1].name
    )
    auto_class = architecture.auto_class(source.config, whole=not causal_class).__name__
    return SavedModel(
        None if is_new else named, auto_class, is_adapter, isinstance(source.config, NgramConfig)
    )


def card_of(trainer: "Trainer", training: str) -> str:
    is_adapter = trainer.model.module is not trainer.model.stock
    return model_card(described_model(trainer.spec.source, is_adapter, trainer.spec.causal_class), training)


def checkpoint_writer(trainer: "Trainer", side: AuxiliaryFiles, staging: Path, card: str) -> Writer:
    """Sharded processes write their parts into `staging` at once. The `card` is for a merged model."""
    write_state = trainer.optimizer.writer(staging)

    def write(folder: Path) -> None:
        write_state(folder)
        (folder / checkpoints.START).write_text(json.dumps(trainer.start, indent=2))
        (folder / checkpoints.SIDE_FILES).mkdir()
        trainer.model.stock.config.to_json_file(folder / checkpoints.SIDE_FILES / "config.json")
        side.write(folder / checkpoints.SIDE_FILES)
        model_folders.write_card(folder / checkpoints.SIDE_FILES, card)

    return write


def save_stock_model(trainer: "Trainer", folder: str | os.PathLike[str]) -> None:
    # Loaders prefer an adapter to a model, so neither may be left beside the other.
    kind, prefix = (
        ("a model", "model") if trainer.model.module is trainer.model.stock else ("an adapter", "adapter")
    )

    def holds_one(path: Path) -> bool:
        return {re.split("[-_.]", file.name)[0] for file in path.glob("*model*.safetensors")} == {prefix}

    path = _replaceable(trainer, folder, kind, holds_one)
    card = _own_loop_card(trainer)
    _write(trainer, path, partial(model_folders.save, path, model_writer(trainer, side_files(trainer)), card))


def save_trainer(trainer: "Trainer", folder: str | os.PathLike[str]) -> None:
    path = _replaceable(
        trainer, folder, "a saved trainer", lambda path: "trainer" in checkpoints.state_of(path)
    )
    world, optimizer, spec = trainer.world, trainer.optimizer, trainer.spec
    if optimizer.steps is None:
        raise RunError("The last optim_step failed part of the way, so these weights belong to no step.")
    sources = {"model": spec.source} | ({"reference": spec.reference} if spec.reference else {})
    loaded = {role: one.loader.module for role, one in sources.items() if isinstance(one.loader, InMemory)}
    if "model" in loaded and not trainer.planner.machine.shards:
        # It was trained in place. Only the reference has its first weights, or needs them.
        loaded["model"] = ((spec.workload.keeps_reference and trainer.reference) or trainer.model).module
    named = {role: None if role in loaded else one.name for role, one in sources.items()}
    state = {
        "settings": trainer.options.model_dump(exclude={*named, "chat_template_path"}) | named,
        "identity": {name: one for name, one in trainer.identity.items() if _role_in(name) not in loaded},
        "frozen": [name for name, one in trainer.model.module.named_parameters() if not one.requires_grad],
        "started": trainer.started.isoformat(),
        "sample_calls": trainer.sample_calls,
        "pending": trainer.pending,
        "plans": world.gather(lambda: [trainer.planner.workload._asdict(), trainer.planner.record()]),
    }
    gradients = world.gather(lambda: optimizer.gradient.cpu()) if trainer.pending else []
    write_checkpoint = checkpoint_writer(
        trainer,
        side_files(trainer),
        files.partial(path.with_name(f"{path.name}-shards")),
        _own_loop_card(trainer),
    )

    def write(draft: Path) -> None:
        write_checkpoint(draft)
        for role, module in loaded.items():
            _save_copy(module, draft / _COPIES[role], with_adapter=sources[role].is_adapter)
        if gradients:
            save_file({str(rank): one for rank, one in enumerate(gradients)}, draft / _GRADIENT)

    stored = {"trainer": strict_json.as_stored(state)}
    _write(trainer, path, partial(checkpoints.write, path, optimizer.steps, stored, {}, {}, write))


class SavedTrainer:
    """Making one verifies the folder, and reads how to make the trainer again."""

    def __init__(self, folder: str | os.PathLike[str], changed: Mapping[str, object]) -> None:
        self._path = path = files.expand_home(folder).resolve()
        if not path.exists() and files.replaced(path).exists():  # A save was killed between two renames.
            self._path = path = files.replaced(path)
        if not (path / checkpoints.MANIFEST).is_file():
            raise InputError(f"{folder} holds no saved trainer. Give the folder that Trainer.save() wrote.")
        self._checkpoint = checkpoints.verified(path)
        if "trainer" not in self._checkpoint.state:
            raise InputError(
                f"{folder} is a job's checkpoint. Resume that job, or start from it: Trainer(folder)."
            )
        self._state: dict[str, Any] = self._checkpoint.state["trainer"]
        TrainerSettings.refuse_unknown(changed)
        if fixed := [
            name for name in changed if name not in _COPIES and not TrainerSettings.trait(name, "resumable")
        ]:
            raise InputError(f"{fixed[0]} cannot change when a trainer is loaded. Drop it.")
        # Saved files do not decide whether a model's own code may run.
        values = self._state["settings"] | {"trust_remote_code": False} | dict(changed)
        for role, name in _COPIES.items():
            if (path / name).is_dir() and role not in changed:
                values[role] = self._load_copy(path / name, values["trust_remote_code"])
        self.settings = TrainerSettings.parse(values)
        self.tokenizer = path / checkpoints.SIDE_FILES
        self.started = datetime.fromisoformat(self._state["started"])

    def restore(self, trainer: "Trainer") -> None:
        state, world = self._state, trainer.world
        if changed := changes.changed_values(strict_json.as_stored(trainer.identity), state["identity"]):
            name, saved = changed.popitem()
            change = changes.describe(name, saved, trainer.identity.get(name))
            raise InputError(
                f"{self._path} was saved with another model: {change}. "
                "Put that model back, or name another copy of it with model= or reference=."
            )
        world.everywhere(partial(trainer.optimizer.load, self._path, self._checkpoint.step))
        trainer.sample_calls, trainer.pending = (
            state["sample_calls"],
            [Totals(*one) for one in state["pending"]],
        )
        workload, plan = state["plans"][world.rank % len(state["plans"])]
        trainer.planner.restore(Workload(**workload), plan)
        if trainer.pending:
            if (len(state["plans"]), state["settings"]["shard"]) != (world.size, self.settings.shard):
                raise InputError(
                    f"{self._path} was saved before optim_step, with a gradient for each of its "
                    f"{len(state['plans'])} processes. Load it with as many, and the same shard."
                )
            trainer.optimizer.gradient.copy_(load_file(self._path / _GRADIENT)[str(world.rank)])

    def _load_copy(self, folder: Path, trust_remote_code: bool) -> PreTrainedModel:
        module = ModelSource(str(folder), self._path / checkpoints.SIDE_FILES, trust_remote_code).load(None)
        module.name_or_path = module.config.name_or_path = (folder / "name.txt").read_text()
        if (folder / "adapter").is_dir():
            from peft import PeftModel

            module = PeftModel.from_pretrained(
                module, folder / "adapter", is_trainable=True, torch_device="cpu"
            )
        for name, weight in module.named_parameters():
            weight.requires_grad_(name not in self._state["frozen"])
        return module


def _own_loop_card(trainer: "Trainer") -> str:
    options = {name: one for name, one in trainer.options.changed().items() if name != "model"}
    if trainer.spec.reference:
        options["reference"] = trainer.spec.reference.name
    return card_of(trainer, training_sections("tetherlm.Trainer", trainer.optimizer.steps or 0, options))


def _role_in(identity_name: str) -> str:
    return "reference" if "reference" in identity_name else "model"


def _save_copy(module: PreTrainedModel, folder: Path, with_adapter: bool) -> None:
    """An adapter that the trainer added is left out, since it follows from the seed."""
    stock = without_peft(module)
    weights = {
        name.replace(".base_layer", "").replace(".original_module", ""): values
        for name, values in stock.state_dict().items()
        if not any(part in name for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))
    }
    with no_progress_bars():
        stock.save_pretrained(folder, state_dict=weights)
    (folder / "name.txt").write_text(stock.config.name_or_path)
    if with_adapter:
        module.save_pretrained(folder / "adapter", save_embedding_layers=False)


def _replaceable(
    trainer: "Trainer", folder: str | os.PathLike[str], what: str, is_ours: Callable[[Path], bool]
) -> Path:
    path, spec = files.expand_home(folder).resolve(), trainer.spec

    def check() -> None:
        if path.exists() and not (path.is_dir() and (is_ours(path) or not any(path.iterdir()))):
            raise InputError(
                f"{folder} holds other files than {what}, and is never overwritten. Choose another."
            )
        if Path.cwd().is_relative_to(path):
            raise InputError(
                f"{folder} is the working directory, and cannot be replaced. Choose a folder in it."
            )
        for source in filter(None, (spec.source, spec.reference)):
            if any(Path(one.name).resolve() == path for one in source.loader.repositories):
                raise InputError(
                    f"{folder} holds a model that this trainer started from. Choose another folder."
                )

    trainer.world.everywhere(check)
    return path


def _write(trainer: "Trainer", path: Path, write: Callable[[], None]) -> None:
    def in_first_process() -> None:
        try:
            if not trainer.world.rank:
                write()
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"Could not write {path}: {error}. Check the space and permissions there."
            ) from error

    trainer.world.everywhere(in_first_process)
