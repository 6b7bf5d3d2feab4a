"""What the jobs that sample for prompts share: checked prompts, and a player for them."""

import logging
import math
from contextlib import ExitStack, closing
from datetime import datetime

from tetherlm.chat.turns import Turns
from tetherlm.episodes.checking import PromptChecker, PromptLimits
from tetherlm.episodes.conversation import Rules
from tetherlm.episodes.prompt_builder import PromptBuilder
from tetherlm.episodes.runner import EpisodeRunner
from tetherlm.episodes.stops import StopStrings
from tetherlm.errors import InputError
from tetherlm.jobs.user_code import UserCode
from tetherlm.memory.plan import EPISODE_BYTES, SAMPLED_TOKEN_BYTES, Workload
from tetherlm.memory.planner import Planner
from tetherlm.models.io.source import ModelSource
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import PromptSet, load_prompts
from tetherlm.rollout.engine import Engines
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.settings import TaskOptions

log = logging.getLogger(__name__)


class Task:
    """Making one refuses a chat template that cannot carry the job's conversations."""

    def __init__(
        self, options: TaskOptions, code: UserCode, source: ModelSource, today: datetime | None = None
    ) -> None:
        self._options, self._code = options, code
        self._encoder = encoder = source.chat_format(options, today)
        self._prompt_builder = PromptBuilder(encoder, code.tool_set)
        self._limits = PromptLimits(source.limit, source.vocab_size, options.max_completion_length)
        skips_long, unknown_id = options.on_long_prompt == "skip", getattr(source.config, "unknown_id", None)
        self._checker = PromptChecker(self._prompt_builder, code.judge, self._limits, skips_long, unknown_id)
        self.end_ids = encoder.end_ids
        self._rules = Rules(
            encoder.codec,
            self._turns(),
            code.tool_set.has_tools,
            options.max_tool_calling_iterations,
            options.skip_special_tokens,
        )

    def load(self, prompts: object, stack: ExitStack, progress: Progress) -> PromptSet:
        """Reads and checks every row. `stack` closes the result."""
        loaded = load_prompts(
            prompts,
            self._options,
            accept=self._checker,
            on_progress=lambda rows: progress("Checking prompts", rows),
            may_be_empty=bool(self._code.tool_set.factories),
        )
        stack.enter_context(closing(loaded))
        self._code.judge.check_columns(loaded.column_names)
        self._code.tool_set.check_columns(loaded.column_names)
        if loaded.skipped:
            log.warning("Skipped %d of %d prompts as too long.", loaded.skipped, loaded.skipped + len(loaded))
        return loaded

    @property
    def longest_prompt(self) -> int:
        """Of all that were loaded."""
        return max(1, self._checker.lengths.longest)

    @property
    def longest_episode(self) -> int:
        known = self.longest_prompt + self._options.max_completion_length
        return (self._limits.context or known) if self._code.tool_set.factories else known

    def workload(
        self, groups: int, group_size: int, keeps_reference: bool = False, processes: int = 1
    ) -> Workload:
        """For one process's share of `groups`."""
        length = self._options.max_completion_length
        return Workload(
            math.ceil(groups / processes),
            group_size,
            self.longest_prompt,
            length,
            self._checker.lengths.shared,
            keeps_reference,
            reward_bytes=self._code.judge.working_bytes(self.longest_prompt),
            data_bytes=groups * group_size * (EPISODE_BYTES + length * SAMPLED_TOKEN_BYTES),
        )

    def sampling(self) -> SamplingParams:
        options = self._options
        stops = StopStrings(options.stop_strings, self._encoder.codec) if options.stop_strings else None
        return SamplingParams(options.max_completion_length, self.end_ids, options.temperature, stops=stops)

    def player(self, engines: Engines, planner: Planner) -> EpisodeRunner:
        return EpisodeRunner(engines, planner, self._prompt_builder, self._rules, self._limits)

    def _turns(self) -> Turns | None:
        tool_set, template = self._code.tool_set, self._encoder.template
        if not (tool_set.has_tools or tool_set.has_replies):
            return None
        if template is None:
            raise InputError(
                f"Tools and user_reply need a chat template, but {self._encoder.why_no_template}. "
                "Pass --chat-template-path chatml-tools, with --chat auto."
            )
        turns = Turns(template, self.end_ids)
        turns.check(tool_set.has_tools, tool_set.has_replies)
        return turns
