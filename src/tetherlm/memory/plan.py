"""The memory plan: how much is done at once. It changes no random number, and gradients only by rounding."""

from dataclasses import dataclass, replace
from typing import NamedTuple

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


@dataclass(frozen=True)
class Plan:
    """Groups are packed up to `micro_batch_tokens`. A larger micro-batch is under the next two limits."""

    rollout_rows: int
    micro_batch_tokens: int
    checkpoint_above: int
    split_above: int
    head_tile: int
    # Two copies that save time, and are the first to go when memory is tight.
    keeps_logits: bool = False
    packs_weights: bool = False

    def stored(self) -> dict[str, int]:
        return {
            "rollout_rows": self.rollout_rows,
            "micro_batch_tokens": self.micro_batch_tokens,
            "checkpoint_above": self.checkpoint_above,
            "split_above": self.split_above,
            "head_tile": self.head_tile,
            "keeps_logits": self.keeps_logits,
            "packs_weights": self.packs_weights,
        }

    @classmethod
    def from_stored(cls, stored: object) -> "Plan | None":
        """None if run.json has no whole plan."""
        names = "rollout_rows", "micro_batch_tokens", "checkpoint_above", "split_above", "head_tile"
        if not isinstance(stored, dict) or not all(
            isinstance(stored.get(name), int) and stored[name] > 0 for name in names
        ):
            return None
        sizes = cls(*(stored[name] for name in names))
        return replace(
            sizes,
            keeps_logits=bool(stored.get("keeps_logits")),
            packs_weights=bool(stored.get("packs_weights")),
        )

    def micro_batch_limit(self, shared: int) -> int:
        """The most tokens to pack together, if a new micro-batch would compute `shared` of them again."""
        # Checkpointing costs a third more, so it pays only where even more than that would be repeated.
        most = self.split_above if 3 * shared > self.checkpoint_above else self.checkpoint_above
        return max(self.micro_batch_tokens, min(most, PREFIX_MULTIPLE * shared))
