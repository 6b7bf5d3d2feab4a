"""Divides a call's episodes into passes that fit the plan and repeat few tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tetherlm.memory.plan import Plan
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.ops.episode import Episode
from tetherlm.ops.tree import Branch

_NOTHING = Branch(())


@dataclass
class MicroBatch:
    """`members` index the call's episodes. A pass over them computes at most `tokens`."""

    members: list[int] = field(default_factory=list)
    tokens: int = 0
    # False for a part of a group that was too large for one pass.
    has_whole_groups: bool = True


def least_sharing(model: LanguageModel, other: LanguageModel | None) -> LanguageModel:
    """Micro-batches that fit this one fit both."""
    return min(
        model, other or model, key=lambda one: (one.batches_episodes, one.route.fast, not one.route.states)
    )


def micro_batches(
    model: LanguageModel, episodes: Sequence[Episode], groups: Sequence[Sequence[int]], plan: Plan
) -> list[MicroBatch]:
    """Groups are sorted by their tokens, so that those with a common prefix meet."""

    def by_tokens(index: int) -> Branch:
        return episodes[index].branch

    def added(previous: Branch, members: Sequence[int]) -> int:
        branches = list(map(by_tokens, members))
        pairs = zip([previous, *branches], branches, strict=False)
        return sum(branch.length - model.shared_tokens(before, branch) for before, branch in pairs)

    def add(batches: list[MicroBatch], members: Sequence[int], whole: bool) -> None:
        alone = added(_NOTHING, members)
        if batches and (last := batches[-1]).has_whole_groups == whole:
            joined = added(by_tokens(last.members[-1]), members)
            if last.tokens + joined <= (
                plan.micro_batch_limit(alone - joined) if whole else plan.split_above
            ):
                last.members += members
                last.tokens += joined
                return
        batches.append(MicroBatch(list(members), alone, whole))

    if not model.batches_episodes:
        return [
            MicroBatch([one], added(_NOTHING, [one]), len(group) == 1) for group in groups for one in group
        ]
    batches: list[MicroBatch] = []
    for group in sorted(
        (sorted(group, key=by_tokens) for group in groups), key=lambda one: by_tokens(one[0])
    ):
        if len(group) == 1 or added(_NOTHING, group) <= plan.split_above:
            add(batches, group, whole=True)
        else:
            for index in group:
                add(batches, [index], whole=False)
    return batches
