"""The whole trainer on completions and rewards that are given, not sampled."""

import copy
import tempfile
from typing import NamedTuple
from unittest import mock

import torch

from tests.tiny import tiny_model, tiny_tokenizer
from tests.tuning import logged, tune
from tetherlm.episodes.drivers import FinishedEpisode
from tetherlm.episodes.runner import EpisodeRunner, RolloutResult
from tetherlm.episodes.trajectory import Trajectory
from tetherlm.memory.planner import Planner
from tetherlm.ops.episode import Episode
from tetherlm.trainer.optimizer import Optimizer

TOKENIZER = tiny_tokenizer()


class Given(NamedTuple):
    """Ids for each prompt; then ids and a reward for each completion, in contiguous groups."""

    prompts: list
    completions: list
    rewards: list
    mask: list | None = None

    def rows(self):
        size = len(self.completions) // len(self.prompts)
        return [(self.prompts[row // size], ids) for row, ids in enumerate(self.completions)]


class Outcome(NamedTuple):
    gradient: dict
    metrics: dict
    samples: list

    @property
    def advantages(self):
        return [sample["advantage"] for sample in self.samples]


def nearby(model, distance=0.02):
    moved, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for weight in moved.parameters():
        weight.data += distance * torch.randn(weight.shape, generator=generator)
    return moved


def model_with(logps):
    """After any text, it gives these log-probs to these tokens. Token 0 gets what is left."""
    model = tiny_model("phi")
    chances = torch.full((model.config.vocab_size,), -9.0)
    chances[list(logps)] = torch.tensor(list(logps.values()), dtype=torch.float32)
    chances[0] = (1 - chances[1:].exp().sum()).log()
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.copy_(chances)
    return model


def run_on(given, reference, *policies, plan=None, **options):
    """The outcome of the last step of a run that starts as `reference` and is then each of `policies`."""
    model, gradient, step = copy.deepcopy(reference), {}, Optimizer.step
    size = len(given.completions) // len(given.prompts)

    def run(runner, prompts, options, drivers):
        rows = [given.rows()[prompt.row * size : (prompt.row + 1) * size] for prompt in prompts]
        return RolloutResult(), [
            [episode_of(*row, options.params.end_ids) for row in group] for group in rows
        ]

    def episode_of(prompt, completion, end_ids):
        episode = Episode(prompt, completion, given.mask, (0.0,) * sum(given.mask or [1] * len(completion)))
        return FinishedEpisode("", Trajectory([episode], "", finished=completion[-1] in end_ids))

    def note_gradient(optimizer, learning_rate):
        gradient.update({name: weight.grad.clone() for name, weight in model.named_parameters()})
        step(optimizer, learning_rate)

    def reward(number):
        return [given.rewards[group * size + index % size] for index, group in enumerate(number)]

    def after_step(metrics):
        if metrics["step"] <= len(policies):
            model.load_state_dict(policies[metrics["step"] - 1].state_dict())

    settings = {
        "prompts": [{"prompt": TOKENIZER.decode(ids), "number": n} for n, ids in enumerate(given.prompts)],
        "prompts_per_step": len(given.prompts),
        "num_generations": size,
        "max_completion_length": max(map(len, given.completions)),
        "max_steps": len(policies) + 1,
        "learning_rate": 0.0,
        "max_grad_norm": 0.0,
        "beta": 0.1,
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(EpisodeRunner, "_run_episodes", run),
        mock.patch.object(Optimizer, "step", note_gradient),
        mock.patch.object(Planner, "within", lambda memory, _, work: work(plan or memory.plan)),
    ):
        tune(model, folder, tokenizer=TOKENIZER, reward=reward, callback=after_step, **settings | options)
        samples = logged(folder, "samples")[-len(given.completions) :]
        return Outcome(gradient, logged(folder)[-1], sorted(samples, key=lambda sample: sample["row"]))


def gradient_of(loss, model):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))


def flat(gradient):
    return torch.cat([gradient[name].flatten() for name in sorted(gradient)])


def assert_same_gradient(actual, expected):
    assert actual.keys() == expected.keys()
    assert (flat(actual) - flat(expected)).norm() < 1e-4 * flat(expected).norm()
