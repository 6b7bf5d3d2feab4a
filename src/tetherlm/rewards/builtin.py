"""Turns a reward's spec into a `Reward`, and defines the simplest built-in ones."""

import difflib
import math
import re

from tetherlm.errors import InputError
from tetherlm.rewards.answers import Exact, Math, Number
from tetherlm.rewards.classifier import Classifier
from tetherlm.rewards.function import UserFunction
from tetherlm.rewards.loading import LoadedFiles, load_object, names_an_object
from tetherlm.rewards.reward import Reward, RewardBatch, RewardLog
from tetherlm.settings import TaskOptions
from tetherlm.text import excerpt

_FORMS = ["number", "math", "exact", "regex:PATTERN", "finished", "length", "classifier:MODEL[:LABEL]"]
_CHOICES = f"Use {', '.join(_FORMS)}, FILE.py:FUNCTION or package.module:FUNCTION."


def load_reward(spec: object, options: TaskOptions, files: LoadedFiles) -> Reward:
    if isinstance(spec, str):
        if built_in := _built_in(spec, options):
            return built_in
        if not names_an_object(spec):
            raise _unknown(spec)
    elif hasattr(spec, "save_pretrained"):
        raise InputError(
            f"The reward is a loaded {type(spec).__name__}. Save it with its tokenizer, "
            "and pass 'classifier:FOLDER'."
        )
    loaded = load_object(spec, "reward", files)
    if isinstance(loaded.value, type):
        raise InputError(f"The reward {loaded.label!r} is a class. Give a function, or an instance of it.")
    return UserFunction(*loaded)


def _built_in(spec: str, options: TaskOptions) -> Reward | None:
    match spec.split(":", 1):
        case ["number"]:
            return Number(spec, spec)
        case ["math"]:
            return Math()
        case ["exact"]:
            return Exact(spec, spec)
        case ["finished"]:
            return Finished(spec, spec)
        case ["length"]:
            return Length(options.max_completion_length)
        case ["regex", pattern] if pattern:
            return Regex(pattern)
        case ["classifier", argument]:
            trusts = getattr(options, "trust_remote_code", False)
            return Classifier(argument, options.max_completion_length, trusts)
    return None


def _unknown(spec: str) -> InputError:
    forms = {form.partition(":")[0]: form for form in _FORMS}
    close = difflib.get_close_matches(spec.lower(), forms, n=1)
    fix = f"Did you mean {forms[close[0]]}?" if close else _CHOICES
    return InputError(f"Unknown reward {excerpt(spec)}. {fix}")


class Regex(Reward):
    def __init__(self, pattern: str) -> None:
        super().__init__("regex", f"regex:{pattern}")
        try:
            self._pattern = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(
                f"The reward {self.label!r} is not a regular expression: {error}. "
                "Put a backslash before a character that should match itself."
            ) from None

    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float]:
        # Where the tags were kept, a pattern may be checking them.
        texts = zip(batch.completions, batch.replies(), batch.dropped_tags(), strict=True)
        return [float(bool(self._pattern.search(reply if tag else text))) for text, reply, tag in texts]

    def lost_tag(self, batch: RewardBatch) -> str | None:
        return next(filter(None, batch.dropped_tags()), None)


class Finished(Reward):
    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float]:
        return [float(finished) for finished in batch.finished]


class Length(Reward):
    def __init__(self, max_completion_length: int) -> None:
        super().__init__("length", "length")
        self._scale = math.log1p(max_completion_length)

    def __call__(self, batch: RewardBatch, log: RewardLog) -> list[float]:
        return [-math.log1p(len(ids)) / self._scale for ids in batch.completion_ids]
