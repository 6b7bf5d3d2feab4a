"""What a job samples for: its checked prompts, its tools and rewards, and the rules of a conversation."""

import logging
import math
from contextlib import ExitStack, closing
from datetime import datetime

from tetherlm.distributed.world import World
from tetherlm.episodes.checking import PromptChecker, PromptLimits
from tetherlm.episodes.conversation import TurnRules
from tetherlm.episodes.user_code import UserCode
from tetherlm.memory.plan import EPISODE_BYTES, SAMPLED_TOKEN_BYTES, Workload
from tetherlm.models.io.source import ModelSource
from tetherlm.progress import Progress
from tetherlm.prompts.columns import Columns
from tetherlm.prompts.prompt_set import PromptSet, load_prompts
from tetherlm.rollout.sampling import SamplingParams, StopStrings
from tetherlm.server.completion import check_chat_template
from tetherlm.settings import TaskOptions
from tetherlm.trainer.loading import ModelSpec

log = logging.getLogger(__name__)


class Task:
    """Making one refuses a chat template that cannot carry the job's conversations."""

    def __init__(
        self, options: TaskOptions, code: UserCode, source: ModelSource, today: datetime | None = None
    ) -> None:
        self.options, self._source, self.rewards, self.tools = options, source, code.rewards, code.tools
        self.chat = chat = source.chat_format(options, today)
        self.agent = code.agent
        if self.agent:
            check_chat_template(chat)
        if is_multi_turn := self.tools.has_tools or self.tools.has_replies:
            chat.check_multi_turn(self.tools.has_tools, self.tools.has_replies)
        self.limits = PromptLimits(source.limit, source.vocab_size, options.max_completion_length)
        skips_long, unknown_id = options.on_long_prompt == "skip", getattr(source.config, "unknown_id", None)
        self._checker = PromptChecker(chat, self.tools, self.rewards, self.limits, skips_long, unknown_id)
        self.rules = TurnRules(
            chat,
            is_multi_turn,
            self.tools.has_tools,
            options.max_tool_calling_iterations,
            options.skip_special_tokens,
        )
        stops = StopStrings(tuple(options.stop_strings), chat.codec) if options.stop_strings else None
        self.params = SamplingParams(
            options.max_completion_length, chat.end_ids, options.temperature, stops=stops
        )

    def load(
        self, prompts: object, stack: ExitStack, progress: Progress, columns: type[Columns] = Columns
    ) -> PromptSet:
        """Reads and checks every row. `stack` closes the result."""
        loaded = load_prompts(
            prompts,
            self.options,
            accept=self._checker,
            on_progress=lambda rows: progress("Checking prompts", rows),
            may_be_empty=bool(self.tools.factories),
            columns=columns,
        )
        stack.enter_context(closing(loaded))
        self.rewards.check_columns(loaded.column_names + ["agent_result"] * bool(self.agent))
        if self.agent:
            self.agent.check_columns(loaded.column_names)
        self.tools.check_columns(loaded.column_names)
        if loaded.skipped:
            log.warning("Skipped %d of %d prompts as too long.", loaded.skipped, loaded.skipped + len(loaded))
        return loaded

    def model_spec(self, world: World, groups: int, group_size: int) -> ModelSpec:
        """For rollouts of `groups` of the loaded prompts, over all processes. It loads any reward model."""
        self.rewards.prepare(str(world.device))
        prompt_length, length = max(1, self._checker.lengths.longest), self.options.max_completion_length
        workload = Workload(
            math.ceil(groups / world.size),
            group_size,
            prompt_length,
            length,
            self._checker.lengths.shared,
            reward_bytes=self.rewards.working_bytes(prompt_length),
            data_bytes=groups * group_size * (EPISODE_BYTES + length * SAMPLED_TOKEN_BYTES),
        )
        # An environment or an agent may make a prompt of any length.
        max_length = ((self.tools.factories or self.agent) and self.limits.context) or prompt_length + length
        return ModelSpec(self._source, self.chat, world, workload, max_length, open_ended=bool(self.agent))
