"""The base class of rewards, the batch that they score, and what they log."""

import json
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tetherlm.rewards.failure import mask_secrets
from tetherlm.rewards.tags import SpecialTokens
from tetherlm.rewards.values import as_list, as_number
from tetherlm.text import excerpt


@dataclass(frozen=True)
class RewardBatch:
    """Each sequence has one entry per completion. Prompts are strings or message lists, not templated."""

    prompts: Sequence[Any]
    completions: Sequence[str]
    completion_ids: Sequence[Sequence[int]]
    finished: Sequence[bool]
    columns: Sequence[Mapping[str, Any]]
    locations: Sequence[str]
    step: int
    max_steps: int
    # The same texts with their special tokens, less the end token; and which tokens those are.
    completions_with_tags: Sequence[str] | None = None
    special_tokens: SpecialTokens = field(default_factory=SpecialTokens)
    # An episode's turns, for users' functions. `completions` is then the last assistant turn.
    messages: Sequence[Sequence[Mapping[str, Any]]] | None = None
    environments: Sequence[object] | None = None
    agent_results: Sequence[object] | None = None

    def only(self, row: int) -> "RewardBatch":
        """Returns a batch of that one completion."""
        lists: dict[str, Any] = {name: one for name, one in vars(self).items() if isinstance(one, Sequence)}
        return replace(self, **{name: values[row : row + 1] for name, values in lists.items()})

    def replies(self) -> list[str]:
        """Returns the text that built-in rewards read: each completion's last part between special tags."""
        return [self.special_tokens.last_part(text) for text in self._tagged()]

    def dropped_tags(self) -> list[str | None]:
        """Returns for each completion a tag that decoding left out of it, if there is one."""
        tags = sorted(self.special_tokens.tags)
        return [
            next((tag for tag in tags if tagged.count(tag) > text.count(tag)), None)
            for text, tagged in zip(self.completions, self._tagged(), strict=True)
        ]

    def _tagged(self) -> Sequence[str]:
        return self.completions if self.completions_with_tags is None else self.completions_with_tags


class RewardLog:
    """What rewards log about one batch, as values that strict JSON can hold."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        number = as_number(value)
        if number is None:
            raise TypeError(f"log_metric({name!r}, ...) takes one number, not {excerpt(value)}")
        # A mean over no rows is NaN, which is no reason to stop a run.
        if math.isfinite(number):
            self._metrics[str(name)].append(number)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        entries = as_list(values, self._rows + 1)
        if entries is None:
            raise TypeError(f"log_extra({column!r}, ...) takes a list, not {excerpt(values)}")
        text = json.dumps(entries, default=_plain)
        self.extras.setdefault(str(column), []).extend(json.loads(text, parse_constant=lambda _: None))

    def metrics(self) -> dict[str, float]:
        return {name: sum(v / len(values) for v in values) for name, values in self._metrics.items()}

    def merge(self, other: "RewardLog", rows: slice) -> None:
        """Adds what was logged about some of the rows."""
        for name, values in other._metrics.items():
            self._metrics[name] += values
        for column, entries in other.extras.items():
            self.extras.setdefault(column, [None] * self._rows)[rows] = entries


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else mask_secrets(str(value))


class Reward(ABC):
    """`name` is its name in metrics, `label` its name in run.json, and `code` goes into the fingerprint."""

    is_built_in = True
    is_async = False

    def __init__(self, name: str, label: str, code: bytes = b"") -> None:
        self.name, self.label, self.code = name, label, code

    @abstractmethod
    def __call__(self, batch: RewardBatch, log: RewardLog) -> object:
        """Returns one value per completion, or an awaitable of them. `RewardSet` checks the result."""

    def prepare(self, device: str) -> None:  # noqa: B027
        """Loads its model, if it has one."""

    def close(self) -> None:  # noqa: B027
        """Ends any process that it started."""

    def working_bytes(self, longest_prompt: int | None) -> int:
        """Returns the most that a call allocates on the device, beyond what `prepare` loaded."""
        return 0

    def lost_tag(self, batch: RewardBatch) -> str | None:
        """Returns a special token that it might look for, but that decoding dropped."""
        return None

    def check_columns(self, names: Collection[str]) -> None:  # noqa: B027
        """Raises `InputError` if a column that it needs is missing."""

    def check_row(self, columns: Mapping[str, Any], location: str) -> None:  # noqa: B027
        """Raises `InputError` if this row cannot be scored."""
