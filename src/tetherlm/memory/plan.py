"""The memory plan: how much is done at once. It changes no random number, and gradients only by rounding."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

# A micro-batch is made this many times as long as the prefix that it would repeat, where memory allows.
PREFIX_MULTIPLE = 16
# As Python objects: an episode, and a sampled token's id and log-probs, and a given token's id.
EPISODE_BYTES, SAMPLED_TOKEN_BYTES, GIVEN_TOKEN_BYTES = 2048, 200, 100


class Workload(NamedTuple):
    """The largest step of one process: `groups` prompts with `group_size` completions each."""

    groups: int
    group_size: int
    prompt_length: int
    completion_length: int
    # The tokens that all prompts begin with.
    shared_prefix: int = 0
    keeps_reference: bool = False
    # Without sampling there is no rollout to plan.
    samples: bool = True
    # What the rewards allocate while they run.
    reward_bytes: int = 0
    # What the whole step's episodes or windows take in each process.
    data_bytes: int = 0
    # Whether a backward pass adds to a gradient from earlier calls, of which a copy is then kept.
    accumulates: bool = False
    # Whether the loss is the exact KL, so that a pass also holds the reference's outputs.
    exact_kl: bool = False

    def covers(self, other: "Workload") -> bool:
        if other.samples and not (self.samples and other.completion_length <= self.completion_length):
            return False
        # Only a rollout keeps prompts and completions apart.
        spare = 0 if other.samples else self.completion_length - other.completion_length
        return (
            other.prompt_length <= self.prompt_length + spare
            and other.groups <= self.groups
            and other.group_size <= self.group_size
            and other.accumulates <= self.accumulates
            and other.exact_kl <= self.exact_kl
        )


@dataclass(frozen=True)
class Plan:
    """Groups are packed up to `micro_batch_tokens`. A larger micro-batch is under the next two limits."""

    rollout_rows: int
    micro_batch_tokens: int
    checkpoint_above: int
    split_above: int
    head_tile: int
    # The backward pass then need not compute them again. It is the first to go when memory is tight.
    keeps_logits: bool = False

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Plan | None":
        """None if run.json has no whole plan."""
        values = {field.name: stored.get(field.name, field.default) for field in fields(cls)}
        is_whole = all(isinstance(one, bool) or (isinstance(one, int) and one > 0) for one in values.values())
        return cls(**values) if is_whole else None

    def micro_batch_limit(self, shared: int) -> int:
        """The most tokens to pack together, if a new micro-batch would compute `shared` of them again."""
        # Checkpointing costs a third more, so it pays only where even more than that would be repeated.
        most = self.split_above if 3 * shared > self.checkpoint_above else self.checkpoint_above
        return max(self.micro_batch_tokens, min(most, PREFIX_MULTIPLE * shared))
