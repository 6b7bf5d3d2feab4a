"""The README.md of a saved model: where it came from, how it did, and how to load it.

A card is made to be published. So it gives a file by its name alone, and no data, prompt or address.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tetherlm.report.formatting import number, steps
from tetherlm.report.history import LogRow, number_at
from tetherlm.report.tables import held_out_rows
from tetherlm.runs import record
from tetherlm.text import shorten, visible

_TRAINING = "## Training"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_MODELS = ("reference", "teacher")
_FILES = ("prompts", "eval_prompts", "examples", "eval_examples", "corpus", "tokenizer", "chat_template_path")
_FUNCTIONS = ("reward", "tools", "environment_factory", "agent", "advantage_function")
_CHOICES = (
    "kl",
    "loss_type",
    "scale_rewards",
    "importance_sampling_level",
    "lr_scheduler_type",
    "dtype",
    "chat",
)
_LISTS = ("reward_weights", "lora_target_modules")
_LAST_STEP = ("loss", "reward", "kl", "accuracy", "margin", "completion_length")


class SavedModel(NamedTuple):
    """`base` is the name or folder that it started from, or None. `auto_class` loads it or its base."""

    base: str | None
    auto_class: str
    is_adapter: bool
    is_ngram: bool


def model_card(model: SavedModel, training: str) -> str:
    """`training` is the sections on how the model was made."""
    base = None if model.base is None else _model_name(model.base)
    is_on_hub = base is not None and base == model.base and bool(_HUB_NAME.fullmatch(base))
    header = [
        f"library_name: {'peft' if model.is_adapter else 'transformers'}",
        "pipeline_tag: text-generation",
        *[f'base_model: "{base}"'] * is_on_hub,
        "tags: [tetherlm]",
    ]
    origin = f"[{base}](https://huggingface.co/{base})" if is_on_hub else f"the local model {_code(base)}"
    if base is None:
        summary = "This model was trained from new weights"
    else:
        summary = (
            f"This is an adapter for {origin}, trained" if model.is_adapter else f"This is {origin}, tuned"
        )
    sections = ["\n".join(["---", *header, "---"]), "# Model card", f"{summary} with tetherlm."]
    return "\n\n".join([*sections, "## How to load it", _loading_code(model, is_on_hub), training]) + "\n"


def training_sections(
    job: str,
    taken: int,
    settings: Mapping[str, object],
    metrics: LogRow | None = None,
    evaluations: Sequence[LogRow] = (),
) -> str:
    """`metrics` are the last step's, and `evaluations` are of the start and of this model."""
    shown = [(_code(name), _shown(name, value)) for name, value in settings.items()]
    parts = [_TRAINING, f"It took {steps(taken)} of `{job}`.", _table(["Setting", "Value"], shown)]
    if figures := held_out_rows(evaluations):
        header = [f"After {steps(row['step'])}" if row["step"] else "Before" for row in evaluations]
        cells = [[label, *map(str, row)] for label, row in figures]
        parts += ["## Results", _table(["Held out", *header], cells)]
    elif last := [
        (name, number(one)) for name in _LAST_STEP if (one := number_at(metrics, name)) is not None
    ]:
        parts += ["## Results", "Nothing was held out.", _table(["In the last step", "Value"], last)]
    return "\n\n".join(parts)


def merged_sections(card: str) -> str:
    """For a model that was merged from one with this card, which may be blank."""
    training = "".join(card.partition(_TRAINING + "\n\nIt took")[1:]).strip() or _TRAINING
    return training.replace(_TRAINING, f"{_TRAINING}\n\n`tetherlm merge` made a plain model of it.", 1)


def _loading_code(model: SavedModel, base_is_on_hub: bool) -> str:
    lines = ["import tetherlm.ngram  # This lets the Auto classes load it."] * model.is_ngram
    lines += ["from peft import PeftModel"] * model.is_adapter
    lines += [f"from transformers import {model.auto_class}, AutoTokenizer", ""]
    lines += ['name = "."  # Give this folder, or its name on the Hub.']
    lines += ["tokenizer = AutoTokenizer.from_pretrained(name)"]
    if model.is_adapter:
        base = model.base if base_is_on_hub else "BASE_MODEL_FOLDER"
        lines += [f'base = {model.auto_class}.from_pretrained("{base}")']
        lines += ["model = PeftModel.from_pretrained(base, name)"]
    else:
        lines += [f"model = {model.auto_class}.from_pretrained(name)"]
    return "\n".join(["```python", *lines, "```"])


def _shown(name: str, value: object) -> str:
    values = list(map(str, value if isinstance(value, list) else [value]))
    if isinstance(value, int | float) or name in (*_CHOICES, *_LISTS):
        return ", ".join(map(_code, values))
    if name in _MODELS:
        return _code(_model_name(str(value)))
    # Text that names no file may be the rows themselves.
    is_data = name in _FILES and isinstance(value, list) and not all(map(os.path.exists, values))
    if name in (*_FILES, *_FUNCTIONS) and not is_data:
        return ", ".join(_code(_file_name(one)) for one in values)
    return "set, but not shown here"


def _model_name(name: str) -> str:
    """A name on the Hub stays. A folder gives its last part, and a run's model also the run's name."""
    path = Path(name)
    if _HUB_NAME.fullmatch(name) and not path.exists():
        return name
    is_in_a_run = (path.parent / record.NAME).is_file()
    return f"{path.parent.name} ({path.name})" if is_in_a_run else path.name + "/" * path.is_absolute()


def _file_name(spec: str) -> str:
    """It drops the folders, and a store's address, from a path or from a spec that holds one."""
    if "://" in spec:
        return "a corpus store"
    kind, colon, rest = spec.partition(":")
    if kind == "classifier":
        return f"{kind}:{_model_name(rest.partition(':')[0])}"
    return kind if kind == "regex" else Path(kind).name + colon + Path(rest).name


def _code(value: object) -> str:
    text = " ".join(re.sub("[`|]", " ", visible(str(value))).split())
    return f"`{shorten(text, 200)}`"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
