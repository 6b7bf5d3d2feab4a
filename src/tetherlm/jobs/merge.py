"""Making a plain model of an adapter and its base, or of a checkpoint."""

from functools import partial
from pathlib import Path

import torch

from tetherlm.errors import InputError, RunError, TetherError
from tetherlm.files import expand_home
from tetherlm.models.io.adapters import without_peft
from tetherlm.models.io.loaders import FromCheckpoint
from tetherlm.models.io.saving import save_model
from tetherlm.models.io.source import ModelSource
from tetherlm.report.model_card import merged_sections, model_card
from tetherlm.runs import checkpoints, model_folders
from tetherlm.settings import MergeSettings
from tetherlm.trainer.resolve_model import located
from tetherlm.trainer.saving import described_model


def merge(settings: MergeSettings) -> Path:
    folder = expand_home(settings.output_dir).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{settings.output_dir} is not empty, and is never overwritten. Choose a new --output-dir."
        )
    source = ModelSource(
        located(settings.model, settings.trust_remote_code), None, settings.trust_remote_code
    )
    if not (source.is_adapter or isinstance(source.loader, FromCheckpoint)):
        raise InputError(f"{settings.model} is a whole model, not an adapter. It can be served as it is.")
    # An adapter that was trained on four bits is merged into those very values.
    module = source.load(torch.float32, dequantised=True)
    without_peft(module)  # Refuses an adapter whose merging would change tied weights.
    plain = module.merge_and_unload() if source.is_adapter else module
    dtype = getattr(torch, settings.save_dtype)
    write = partial(save_model, module=plain, files=source.files_to_save(), dtype=dtype, masters={})
    stored = Path(source.name, checkpoints.SIDE_FILES if isinstance(source.loader, FromCheckpoint) else "")
    training = merged_sections(model_folders.read_card(stored))
    card = model_card(described_model(source, is_adapter=False), training)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        model_folders.save(folder, write, card)
    except TetherError:
        raise
    except Exception as error:  # safetensors reports a full disk with an error of its own
        raise RunError(
            f"Could not write {folder}: {error}. Check the space and permissions there."
        ) from error
    return folder
