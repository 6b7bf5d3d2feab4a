"""The memory plan: how much is done at once. It changes no random number, and gradients only by rounding."""

import gc
import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor

from tetherlm.distributed.world import World
from tetherlm.errors import InputError, RunError
from tetherlm.memory import gauges
from tetherlm.memory.costs import LOGIT_BYTES, Demand, measure_costs
from tetherlm.models.language_model import LanguageModel
from tetherlm.text import size_text

log = logging.getLogger(__name__)

T = TypeVar("T")

# Larger sizes would cost memory for little gain. Those for a GPU are estimates.
_USEFUL_TILE = {"cpu": 2**21, "cuda": 2**27}
_USEFUL_ACTIVATION_BYTES = {"cpu": 2**30, "cuda": 2**35}
_SMALLEST_TILE = 2**18


@dataclass(frozen=True)
class Plan:
    """Groups are packed up to `micro_batch_tokens`. A larger one goes alone, under the next two limits."""

    rollout_rows: int
    micro_batch_tokens: int
    checkpoint_above: int
    split_above: int
    head_tile: int


class Memory:
    """Plans within `budget`, or what is free. A `stored` plan is kept if it still fits."""

    def __init__(
        self,
        model: LanguageModel,
        masters: dict[str, Tensor],
        demand: Demand,
        world: World,
        budget: int | None,
        stored: dict[str, Any] | None = None,
    ) -> None:
        self._demand, self._device = demand, model.device
        self.release_cache: Callable[[], None] = lambda: None
        self._costs = measure_costs(model, masters, demand, world.size)
        self._sequence, self._group = (
            model.tokens_in(demand.prompt_length, [demand.completion_length] * count)
            for count in (1, demand.group_size)
        )
        self._bounded = budget is not None and model.device.type == "cuda"
        possible = self._costs.fixed["loaded"] + int(0.95 * gauges.free(model.device))
        self.budget = budget or possible
        trains_all = bool(masters and model.layers) and model.module is model.stock
        plans = world.gather(lambda: self._choose(min(self.budget, possible), stored or {}, trains_all))
        self.plan = min(plans, key=self._estimate)

    def __enter__(self) -> Self:
        if self._bounded:
            total = torch.cuda.mem_get_info(self._device)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, self.budget / total), self._device)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bounded:
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)

    def record(self) -> dict[str, Any]:
        sizes = {
            "budget": self.budget,
            "estimate": self._estimate(self.plan),
            "parts": self._parts(self.plan),
        }
        return sizes | asdict(self.plan)

    def __str__(self) -> str:
        plan = self.plan
        parts = ", ".join(
            f"{name.replace('_', ' ')} {size_text(n)}" for name, n in self._parts(plan).items() if n
        )
        notes = [f"{plan.rollout_rows} completions at a time"] * self._demand.samples
        notes.append(f"micro-batches of {plan.micro_batch_tokens:,} tokens")
        if plan.checkpoint_above < min(self._group, plan.split_above):
            notes.append(f"activation checkpointing above {plan.checkpoint_above:,}")
        if plan.split_above < self._group:
            notes.append(f"groups split above {plan.split_above:,}")
        return f"{self.brief()} ({parts}); {', '.join(notes)}"

    def brief(self) -> str:
        return f"at most {size_text(self._estimate(self.plan))} of {size_text(self.budget)}"

    def rows_at_once(self, group_size: int) -> int:
        """In smaller groups than were planned for, fewer rows share a prompt's cache, so fewer fit."""
        rows = self.plan.rollout_rows
        if group_size >= self._demand.group_size:
            return rows
        each = self._costs.prompt + group_size * self._costs.row
        return min(rows, max(1, self._rollout_bytes(rows) // each * group_size))

    def within(self, phase: Literal["rollout", "update"], work: Callable[[Plan], T]) -> T:
        """`work`'s result. It is started again, with a smaller plan, each time that memory runs out."""
        while True:
            try:
                return work(self.plan)
            except torch.OutOfMemoryError:
                pass  # Only leaving this block frees the failed attempt's tensors.
            if (smaller := self._halved(phase)) == self.plan:
                raise RunError(
                    f"Memory ran out in the {phase}, with the smallest plan. Free the device of other "
                    "programs, raise --memory, or use --lora-r 16."
                )
            log.warning("Memory ran out in the %s. Trying again with a smaller plan.", phase)
            self.plan = smaller
            self.release_cache()
            gc.collect()
            torch.cuda.empty_cache()

    def _choose(self, budget: int, stored: dict[str, Any], trains_all: bool) -> Plan:
        smallest = Plan(1, 1, 1, self._sequence, _SMALLEST_TILE)
        if self._estimate(smallest) > budget:
            raise self._refusal(budget, smallest, trains_all)
        if stored:
            kept = Plan(*(stored[field.name] for field in fields(Plan)))
            if self._estimate(kept) <= budget:
                return kept
            log.warning("The run's memory plan no longer fits. A new one changes results only by rounding.")
        # A process's size differs a little between starts, and the plan should still fit when it resumes.
        headroom = budget // 50 if self._device.type == "cpu" else 0
        return self._largest(max(budget - headroom, self._estimate(smallest)), smallest)

    def _largest(self, budget: int, plan: Plan) -> Plan:
        """The head gets up to a tenth of what is spare, the rollout up to half, and scoring the rest."""
        costs, demand, kind = self._costs, self._demand, self._device.type
        spare = budget - self._estimate(plan)
        tile = min(_USEFUL_TILE[kind], plan.head_tile + spare // 10 // LOGIT_BYTES)
        for_rollout = self._rollout_bytes(1) + spare // 2
        batches = (
            math.ceil(demand.groups / count) * demand.group_size for count in range(1, demand.groups + 1)
        )
        rows = next(
            n
            for n in (*batches, *range(demand.group_size - 1, 0, -1))
            if self._rollout_bytes(n) <= for_rollout
        )
        plan = replace(plan, rollout_rows=rows, head_tile=tile)

        room = budget - self._estimate(plan) + self._parts(plan)["activations"]
        fitting = max(1, room // costs.token)
        useful = min(demand.groups * self._group, _USEFUL_ACTIVATION_BYTES[kind] // costs.short_token or 1)
        # Where even one group needs checkpointing, a GPU is still kept busier by several.
        checkpoints_anyway = kind == "cuda" and fitting < self._group
        packed = min(useful, room // costs.checkpointed_token if checkpoints_anyway else fitting)
        checkpoint_above = min(fitting, max(packed, self._group))
        split_above = max(checkpoint_above, packed, min(room // costs.checkpointed_token, self._group))
        return Plan(rows, packed, checkpoint_above, split_above, tile)

    def _halved(self, phase: str) -> Plan:
        """The failing phase shrinks first. A GPU keeps the rollout's cache, so each can crowd the other."""
        plan = self.plan
        fewer_rows = replace(plan, rollout_rows=max(1, plan.rollout_rows // 2))
        checkpoint_above = max(1, plan.checkpoint_above // 2)
        # Checkpointing saves far more than half, so it is tried before a group is split.
        keeps_groups = checkpoint_above >= self._group // 2 > 1
        fewer_tokens = Plan(
            plan.rollout_rows,
            min(plan.micro_batch_tokens, checkpoint_above),
            checkpoint_above,
            min(plan.split_above, self._group) if keeps_groups else max(1, plan.split_above // 2),
            max(_SMALLEST_TILE, plan.head_tile // 2),
        )
        choices = (fewer_rows, fewer_tokens) if phase == "rollout" else (fewer_tokens, fewer_rows)
        return next((choice for choice in choices if choice != plan), plan)

    def _rollout_bytes(self, rows: int) -> int:
        return math.ceil(rows / self._demand.group_size) * self._costs.prompt + rows * self._costs.row

    def _parts(self, plan: Plan) -> dict[str, int]:
        costs, largest = self._costs, max(plan.split_above, self._sequence)
        return costs.fixed | {
            "rollout": self._rollout_bytes(plan.rollout_rows),
            "activations": max(plan.checkpoint_above * costs.token, largest * costs.checkpointed_token),
            "head": plan.head_tile * LOGIT_BYTES,
        }

    def _estimate(self, plan: Plan) -> int:
        return sum(self._parts(plan).values())

    def _refusal(self, budget: int, smallest: Plan, trains_all: bool) -> InputError:
        # Rounded up, since what is in use differs a little from one start to the next.
        least = math.ceil(self._estimate(smallest) * 1.02 / 2**24) * 16
        limit = (
            f"--memory is {size_text(budget)}"
            if budget == self.budget
            else f"Only {size_text(budget)} is free"
        )
        fixes = ["train an adapter (--lora-r 16)"] * trains_all
        fixes += ["keep no reference (--beta 0)"] * (trains_all and self._demand.keeps_reference)
        return InputError(
            f"{limit}, and this job needs at least {least}MiB. Give it that much (--memory {least}MiB), or "
            f"{', '.join([*fixes, 'use shorter sequences'])}, or a smaller model."
        )
