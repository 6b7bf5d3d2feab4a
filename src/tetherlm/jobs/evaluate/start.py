"""From `eval`'s settings to its figures."""

from contextlib import ExitStack
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from tetherlm.distributed.devices import choose_device
from tetherlm.distributed.world import World
from tetherlm.episodes.rewarding import TrainerState
from tetherlm.episodes.runner import Round
from tetherlm.jobs.evaluate.evaluation import ROWS, Evaluation
from tetherlm.jobs.opening import open_for_use
from tetherlm.jobs.output import opened_output
from tetherlm.jobs.task import Task
from tetherlm.jobs.user_code import UserCode
from tetherlm.memory.costs import forward_token_bytes
from tetherlm.memory.planner import Planner
from tetherlm.progress import Progress
from tetherlm.rollout.engine import Engines
from tetherlm.settings import EvalSettings
from tetherlm.trainer.resolve_model import model_source, reference_source
from tetherlm.training.job import Row


def evaluate(
    settings: EvalSettings, code: UserCode, tokenizer: PreTrainedTokenizerBase | None, progress: Progress
) -> Row:
    world, source = World(choose_device(settings.device)), model_source(settings, tokenizer)
    task, size = Task(settings, code, source), settings.num_generations if settings.temperature else 1
    with ExitStack() as stack:
        prompts = task.load(settings.prompts, stack, progress)
        progress("Loading the model")
        code.judge.prepare(str(world.device))
        workload, longest = task.workload(min(len(prompts), max(1, ROWS // size)), size), task.longest_episode
        reference, reference_token = None, 0
        if settings.reference is not None:
            other, scoring = (
                reference_source(settings.reference, source, settings.trust_remote_code, longest),
                workload._replace(samples=False),
            )
            reference = open_for_use(stack, other, settings, world.device, scoring, longest, compiling=False)
            reference_token = forward_token_bytes(reference, scoring)
        engines = Engines(open_for_use(stack, source, settings, world.device, workload, longest))
        planner = stack.enter_context(
            Planner(
                engines.model,
                (),
                workload,
                world,
                settings.memory,
                None,
                engines.release,
                False,
                reference_token,
            )
        )
        player = task.player(engines, planner)
        evaluation = Evaluation(prompts, player, code.judge, reference, world, progress, settings.pass_reward)
        sampling = replace(task.sampling(), top_k=settings.top_k, top_p=settings.top_p)
        with opened_output(settings.output) as write:
            return evaluation.run(Round((settings.seed, "eval"), size, sampling), TrainerState(), write)
