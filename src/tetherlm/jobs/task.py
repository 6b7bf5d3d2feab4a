"""What `grpo` and `eval` share: prompts checked against the model and the rewards, and a player for them."""

import logging
from contextlib import ExitStack, closing

from tetherlm.episodes.checking import PromptChecker
from tetherlm.episodes.player import Player
from tetherlm.memory.plan import Workload
from tetherlm.memory.planner import Planner
from tetherlm.models.chat import PromptEncoder
from tetherlm.models.language_model import LanguageModel
from tetherlm.models.source import ModelSource
from tetherlm.progress import Progress
from tetherlm.prompts.prompt_set import PromptSet, load_prompts
from tetherlm.rewards.judge import Judge
from tetherlm.rollout.engine import Engines
from tetherlm.rollout.sampling import Sampling
from tetherlm.settings import TaskOptions

log = logging.getLogger(__name__)


class Task:
    def __init__(self, options: TaskOptions, judge: Judge, source: ModelSource) -> None:
        self._options, self.judge, self._tokenizer = options, judge, source.tokenizer
        self._encoder = PromptEncoder(source.tokenizer, options)
        skips_long = options.on_long_prompt == "skip"
        self._checker = PromptChecker(source, self._encoder, judge, options.max_completion_length, skips_long)

    def load(self, prompts: object, stack: ExitStack, progress: Progress) -> PromptSet:
        """Reads and checks every row. `stack` closes the result."""
        loaded = load_prompts(
            prompts,
            self._options,
            accept=self._checker,
            on_progress=lambda rows: progress("Checking prompts", rows),
        )
        stack.enter_context(closing(loaded))
        self.judge.check_columns(loaded.column_names)
        if loaded.skipped:
            log.warning("Skipped %d of %d prompts as too long.", loaded.skipped, loaded.skipped + len(loaded))
        return loaded

    @property
    def longest_prompt(self) -> int:
        """Of all that were loaded."""
        return self._checker.lengths.longest

    @property
    def longest_episode(self) -> int:
        return self.longest_prompt + self._options.max_completion_length

    def workload(self, groups: int, group_size: int, keeps_reference: bool = False) -> Workload:
        lengths = self.longest_prompt, self._options.max_completion_length, self._checker.lengths.shared
        return Workload(groups, group_size, *lengths, keeps_reference)

    def sampling(self, model: LanguageModel) -> Sampling:
        return Sampling(
            self._options.max_completion_length, model.end_ids(self._tokenizer), self._options.temperature
        )

    def player(self, engines: Engines, planner: Planner) -> Player:
        return Player(engines, planner, self._tokenizer, self._encoder, self.longest_prompt)
