"""From `eval`'s settings to its figures."""

from contextlib import ExitStack

from transformers import PreTrainedTokenizerBase

from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.world import World
from tetherlm.episodes.player import Round
from tetherlm.episodes.rewarding import TrainerState
from tetherlm.errors import InputError
from tetherlm.jobs.evaluate.evaluation import ROWS, Evaluation
from tetherlm.jobs.opening import open_for_use
from tetherlm.jobs.task import Task
from tetherlm.jobs.user_code import UserCode
from tetherlm.memory.planner import Planner
from tetherlm.models.source import ModelSource
from tetherlm.progress import Progress
from tetherlm.rollout.engine import Engines
from tetherlm.settings import EvalSettings
from tetherlm.training.job import Row


def evaluate(
    settings: EvalSettings, code: UserCode, tokenizer: PreTrainedTokenizerBase | None, progress: Progress
) -> Row:
    world = World(choose_device(settings.device))
    source = ModelSource(settings.model, tokenizer, settings.trust_remote_code, settings.chat_template_path)
    reference_source = None if settings.reference is None else _reference_source(settings, source)
    task, size = Task(settings, code, source), settings.num_generations
    with ExitStack() as stack:
        prompts = task.load(settings.prompts, stack, progress)
        progress("Loading the model")
        model = open_for_use(stack, source, settings, world.device, task.longest_episode)
        reference = None
        if reference_source:
            longest = task.longest_episode
            reference = open_for_use(
                stack, reference_source, settings, world.device, longest, compiling=False
            )
        code.judge.prepare(str(world.device))
        workload = task.workload(min(len(prompts), max(1, ROWS // size)), size)
        engines = Engines(model)
        planner = stack.enter_context(
            Planner(model, {}, workload, world, settings.memory, None, engines.release)
        )
        evaluation = Evaluation(
            prompts, task.player(engines, planner), code.judge, reference, world, progress
        )
        return evaluation.run(Round((settings.seed, "eval"), size, task.sampling()), TrainerState())


def _reference_source(settings: EvalSettings, source: ModelSource) -> ModelSource:
    tokenizer = None if isinstance(settings.reference, str) else source.tokenizer
    reference = ModelSource(settings.reference, tokenizer, settings.trust_remote_code)
    if (
        reference.vocab_size != source.vocab_size
        or reference.tokenizer.get_vocab() != source.tokenizer.get_vocab()
    ):
        raise InputError(
            f"The reference {reference.name!r} has another vocabulary than the model, so no KL joins them. "
            "Give the model that this one was tuned from."
        )
    return reference
