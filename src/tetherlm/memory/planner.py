"""Chooses the largest useful plan within the budget, and a smaller one if memory runs out all the same."""

import gc
import logging
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Literal, Self, TypeVar

import torch

from tetherlm.distributed.world import World
from tetherlm.errors import InputError, RunError
from tetherlm.memory import gauges
from tetherlm.memory.costs import LOGIT_BYTES, Footprint, costs_of
from tetherlm.memory.fixed import Machine, Weights, fixed_parts
from tetherlm.memory.forecast import fixes_for, refusal
from tetherlm.memory.plan import PREFIX_MULTIPLE, Plan, Workload
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.route import OptimizationFailed
from tetherlm.text import size_text

log = logging.getLogger(__name__)

T = TypeVar("T")

# Larger sizes would cost memory for little gain. Those for a GPU are estimates.
_USEFUL_TILE = {"cpu": 2**21, "cuda": 2**27}
_USEFUL_ACTIVATION_BYTES = {"cpu": 2**30, "cuda": 2**35}
_SMALLEST_TILE = 2**18


class Planner:
    """Plans for training the weights named in `trained` within `budget`, or within what is free.

    A `stored` plan, from `record`, is kept if it still fits. Before work is started again, `release` frees
    what earlier work keeps, such as a GPU's cache. `reference_token` is what a token costs in a reference of
    another shape.
    """

    def __init__(
        self,
        model: LanguageModel,
        trained: Collection[str],
        workload: Workload,
        world: World,
        budget: int | None,
        stored: Mapping[str, object] | None = None,
        release: Callable[[], None] = lambda: None,
        shards: bool = False,
        reference_token: int = 0,
        outline: bool = False,
    ) -> None:
        self._model, self.workload, self._device, self.release = model, workload, model.device, release
        self.machine = Machine(model.device.type, model.dtype, world.size, shards, outline)
        self._trains_all = bool(trained and model.layers) and model.module is model.stock
        self._weights, self._loaded = Weights.of(model.module, trained), gauges.in_use(model.device)
        self._footprint = Footprint.of(model, bool(trained), workload, reference_token)
        self._bounded = budget is not None and model.device.type == "cuda"
        possible = gauges.possible(model.device)
        self.budget = budget or possible
        self._usable = min(self.budget, possible)
        # The sizes that were lowered when memory ran out. No later plan goes above them.
        self._ceilings: dict[str, int] = {}
        self._price(workload)
        self.plan = min(
            world.gather(lambda: self._choose(Plan.from_stored(stored or {}))), key=self._estimate
        )

    def __enter__(self) -> Self:
        if self._bounded:
            total = torch.cuda.mem_get_info(self._device)[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, self.budget / total), self._device)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bounded:
            torch.cuda.set_per_process_memory_fraction(1.0, self._device)

    def record(self) -> dict[str, object]:
        sizes = {
            "budget": self.budget,
            "estimate": self._estimate(self.plan),
            "parts": self._parts(self.plan),
        }
        return {**sizes, **asdict(self.plan)}

    def restore(self, workload: Workload, stored: Mapping[str, object]) -> None:
        """Goes back to an earlier plan for `workload`, if that still fits."""
        with suppress(InputError):  # Then the next call's own needs decide.
            self._plan_for(workload, Plan.from_stored(stored))

    def __str__(self) -> str:
        plan = self.plan
        parts = ", ".join(
            f"{name.replace('_', ' ')} {size_text(n)}" for name, n in self._parts(plan).items() if n
        )
        notes = [f"{plan.rollout_rows} completions at a time"] * self.workload.samples
        notes.append(f"micro-batches of {plan.micro_batch_tokens:,} tokens")
        if plan.checkpoint_above < plan.split_above:
            notes.append(f"activation checkpointing above {plan.checkpoint_above:,}")
        if plan.split_above < self._group:
            notes.append(f"groups split above {plan.split_above:,}")
        return f"{self.brief()} ({parts}); {', '.join(notes)}"

    def brief(self) -> str:
        return f"at most {size_text(self._estimate(self.plan))} of {size_text(self.budget)}"

    def cover(self, needed: Workload) -> None:
        """Plans again if a call needs more than was planned for. If it is refused, the plan stays."""
        planned = self.workload
        if planned.covers(needed):
            return
        self.release()
        # With some to spare, so that this happens only a few times in a run.
        spare = needed._replace(prompt_length=needed.prompt_length + needed.prompt_length // 8)
        try:
            self._plan_for(
                Workload._make(map(max, planned, spare))._replace(shared_prefix=needed.shared_prefix)
            )
        except InputError:
            self._plan_for(needed)

    @property
    def forward_tokens(self) -> int:
        """The tokens that a pass without gradients may hold."""
        return max(1, self._parts(self.plan)["activations"] // self._costs.forward_token)

    def cache_slots(self, groups: int, group_size: int) -> tuple[int, int]:
        """How many completions and prompts to cache. Smaller groups than planned need more prompts."""
        planned = self._rollout_bytes(self.plan.rollout_rows)
        for slots in range(min(self.plan.rollout_rows, groups * group_size), 1, -1):
            if self._cache_bytes(slots, prompt_slots := _prompt_slots(slots, groups, group_size)) <= planned:
                return slots, prompt_slots
        return 1, 1

    def within(self, phase: Literal["rollout", "update"], work: Callable[[Plan], T]) -> T:
        """Runs `work`, and again, with a new plan, if memory runs out or an optimization fails."""
        if self.machine.shards and phase == "update":
            return work(self.plan)  # The other processes are in the middle of the same pass.
        while True:
            try:
                return work(self.plan)
            except OptimizationFailed as failure:
                self._model.fall_back(failure)
                self._plan_for(self.workload)
            except torch.OutOfMemoryError:
                self._shrink(phase)
            # Only now that the exception is gone can the failed attempt's tensors be freed.
            self.release()
            gc.collect()
            torch.cuda.empty_cache()

    @property
    def _sequence(self) -> int:
        """The tokens that scoring computes for the longest episode."""
        return self.workload.prompt_length + self.workload.completion_length - 1

    @property
    def _group(self) -> int:
        each = self.workload.completion_length - 1 if self._model.route.fast else self._sequence
        return self._sequence + (self.workload.group_size - 1) * each

    def _price(self, workload: Workload) -> None:
        self.workload, self._costs = workload, costs_of(self._model, self._footprint, workload)
        self._fixed = {"loaded": self._loaded, **fixed_parts(self._weights, workload, self.machine)}

    def _plan_for(self, workload: Workload, stored: Plan | None = None) -> None:
        planned = self.workload
        self._price(workload)
        try:
            sizes = asdict(self._choose(stored))
        except InputError:
            self._price(planned)
            raise
        sizes |= {name: min(sizes[name], ceiling) for name, ceiling in self._ceilings.items()}
        self.plan = Plan(**sizes)

    def _choose(self, stored: Plan | None) -> Plan:
        budget, smallest = self._usable, Plan(1, 1, 1, self._sequence, _SMALLEST_TILE)
        if self._estimate(smallest) > budget:
            fixes = fixes_for(self._trains_all, self.workload, self.machine)
            raise refusal(budget, budget == self.budget, self._estimate(smallest), fixes)
        if stored and self._estimate(stored) <= budget:
            return stored
        if stored:
            log.warning("The run's memory plan does not fit now. A new one changes results only by rounding.")
        # A process's size differs a little between starts, and the plan should still fit when it resumes.
        headroom = budget // 50 if self._device.type == "cpu" else 0
        return self._largest(max(budget - headroom, self._estimate(smallest)), smallest)

    def _largest(self, budget: int, plan: Plan) -> Plan:
        """The head gets up to a tenth of what is spare, the rollout up to half, and scoring the rest."""
        costs, workload, kind = self._costs, self.workload, self._device.type
        spare = budget - self._estimate(plan)
        tile = min(_USEFUL_TILE[kind], plan.head_tile + spare // 10 // LOGIT_BYTES)
        for_rollout = self._rollout_bytes(1) + spare // 2
        every, most = workload.groups * workload.group_size, for_rollout // max(1, costs.slot)
        rows = next(
            n for n in range(min(every, max(1, most)), 0, -1) if self._rollout_bytes(n) <= for_rollout
        )
        plan = replace(plan, rollout_rows=rows, head_tile=tile)

        free = budget - self._estimate(plan) + self._parts(plan)["activations"]
        fitting, shared = max(1, free // costs.token), workload.shared_prefix * self._model.route.fast
        step = shared + workload.groups * (self._group - shared)
        useful = min(step, max(1, _USEFUL_ACTIVATION_BYTES[kind] // costs.token))
        # Where even one group needs checkpointing, a GPU is still kept busier by several.
        checkpoints_anyway = kind == "cuda" and fitting < self._group
        packed = min(useful, free // costs.checkpointed_token if checkpoints_anyway else fitting)
        wanted = max(packed, self._group, min(step, PREFIX_MULTIPLE * shared))
        checkpoint_above = min(fitting, wanted)
        split_above = max(checkpoint_above, packed, min(free // costs.checkpointed_token, wanted))
        plan = Plan(rows, packed, checkpoint_above, split_above, tile)
        keeping = replace(plan, keeps_logits=True)
        return keeping if costs.kept_logits and self._estimate(keeping) <= budget else plan

    def _shrink(self, phase: str) -> None:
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
        if choices == (plan, plan):
            raise RunError(
                f"Memory ran out in the {phase}, with the smallest plan. Free the device of other "
                "programs, raise --memory, or use --lora-r 16."
            ) from None
        log.warning("Memory ran out in the %s. Trying again with a smaller plan.", phase)
        self.plan = next(choice for choice in choices if choice != plan)
        self._ceilings |= dict(asdict(self.plan).items() - asdict(plan).items())

    def _rollout_bytes(self, slots: int) -> int:
        return self._cache_bytes(slots, _prompt_slots(slots, self.workload.groups, self.workload.group_size))

    def _cache_bytes(self, slots: int, prompt_slots: int) -> int:
        spare = self._model.route.graphs or self._model.route.compiled
        return prompt_slots * self._costs.prompt_slot + (slots + spare) * self._costs.slot

    def _parts(self, plan: Plan) -> dict[str, int]:
        costs, largest = self._costs, max(plan.split_above, self._sequence)
        return self._fixed | {
            "rollout": self._rollout_bytes(plan.rollout_rows),
            "activations": max(
                plan.checkpoint_above * (costs.token + plan.keeps_logits * costs.kept_logits),
                largest * costs.checkpointed_token,
            ),
            "head": plan.head_tile * LOGIT_BYTES,
        }

    def _estimate(self, plan: Plan) -> int:
        return sum(self._parts(plan).values())


def _prompt_slots(slots: int, groups: int, group_size: int) -> int:
    """Twice what full groups would need, since a group's last episode keeps its prompt while others start."""
    return min(groups, slots, 2 * math.ceil(slots / group_size))
