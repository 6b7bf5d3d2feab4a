"""From `eval`'s settings to its figures."""

from contextlib import ExitStack
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from tetherlm.distributed.world import join_world
from tetherlm.episodes.runner import EpisodeRunner, RolloutOptions, prompts_per_rollout
from tetherlm.episodes.task import Task
from tetherlm.episodes.user_code import UserCode
from tetherlm.jobs.evaluate.evaluation import Evaluation
from tetherlm.progress import Progress
from tetherlm.runs.output_file import opened_output
from tetherlm.settings import EvalSettings
from tetherlm.trainer.policy import Policy
from tetherlm.trainer.resolve_model import model_source, reference_source
from tetherlm.training.job import Row


def evaluate(
    settings: EvalSettings, code: UserCode, tokenizer: PreTrainedTokenizerBase | None, progress: Progress
) -> Row:
    with ExitStack() as stack:
        world = stack.enter_context(join_world(settings.device))
        task = Task(settings, code, model_source(settings, tokenizer))
        prompts = task.load(settings.prompts, stack, progress)
        world.require_same({"prompts": prompts.fingerprint})
        progress("Loading the model")
        size = settings.num_generations if settings.temperature else 1
        groups = min(len(prompts), prompts_per_rollout(size, world))
        spec = task.model_spec(world, groups, size)
        reference = reference_source(
            settings.reference, spec.source, settings.trust_remote_code, spec.max_length
        )
        policy = stack.enter_context(Policy(spec._replace(reference=reference), settings))
        runner = EpisodeRunner(policy, task)
        stack.callback(runner.close)
        params = replace(task.params, top_k=settings.top_k, top_p=settings.top_p)
        write = stack.enter_context(opened_output(None if world.rank else settings.output))
        evaluation = Evaluation(prompts, runner, progress, settings.pass_reward)
        with world.interrupts:  # SIGTERM then also ends the processes that agents and tools started.
            figures = evaluation.run(RolloutOptions((settings.seed, "eval"), size, params), write)
        world.interrupts.raise_if_received()
        return figures
