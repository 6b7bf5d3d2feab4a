"""Comparing tetherlm's paths with a model's stock forward, one episode at a time."""

import torch

from tests.tiny import END, stock_logps
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.layers import our_forwards
from tetherlm.ops.episode import Episode
from tetherlm.ops.sampling import sample_key
from tetherlm.rollout.check import choose_route
from tetherlm.rollout.engine import Engine
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity

TILE = 2**20
PROMPTS = [[5, 9, 7, 30, 11, 12], [5, 9], [44]]
_KEPT_OPEN = []


def episodes_of(*groups):
    return [Episode(prompt, ids) for prompt, completions in groups for ids in completions]


EPISODES = [
    *episodes_of(
        (PROMPTS[0], [[20, 21, 22], [8, 8, 40, 6, END], [END], [20, 21, 23]]),
        (PROMPTS[1], [[33, 4, 17, 19, 25, 26, 27]]),
        (PROMPTS[2], [[9, 10], [31, 32, END]]),
    ),
    Episode(PROMPTS[2], [31, 5, 6, 7, 8], [1, 0, 0, 1, 0]),
]


def routed(module, route=None, longest=64, **optimizations):
    """Our forwards stay on the module. Outside our passes they are stock."""
    _KEPT_OPEN.append(our_forwards(module))
    _KEPT_OPEN[-1].__enter__()
    return LanguageModel(module, route or choose_route(module, longest, **optimizations))


def starts(prompts=PROMPTS, size=3):
    return [(prompt, sample_key(row, place)) for row, prompt in enumerate(prompts) for place in range(size)]


def engine_for(model, sampling, slots=64, prompt_slots=8, group_size=16, prefill_tokens=64):
    engines = model if isinstance(model, Engine) else Engine(model)
    return engines.begin(sampling, Capacity(slots, prompt_slots, group_size, 32, prefill_tokens))


def ids_of(sampled):
    return [generation.ids for generation in sampled]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("tetherlm")]


def gradient(module, logps):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    # Unequal factors, so that tokens in the wrong order would show.
    loss = logps @ torch.linspace(-1, 2, len(logps), device=logps.device) / len(logps)
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights, materialize_grads=True)])


def expected_logps(module, episodes, temperature=1.0):
    whole = (stock_logps(module, one.prompt_ids, one.completion_ids, temperature) for one in episodes)
    return torch.cat([logps[one.sampled_indices] for logps, one in zip(whole, episodes, strict=True)])


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=1e-4, rtol=1e-4)


def assert_scores_as_stock(model, episodes=EPISODES, temperature=0.8, checkpointing=False):
    actual = model.score(episodes, temperature, TILE, checkpointing).logps
    expected = expected_logps(model.module, episodes, temperature)
    assert_close(actual, expected)
    expected_gradient = gradient(model.module, expected)
    assert expected_gradient.abs().max() > 0.01
    assert_close(gradient(model.module, actual), expected_gradient)


@torch.no_grad()
def assert_sampled_as_stock(module, sampled):
    logps = torch.tensor([logp for generation in sampled for logp in generation.logps])
    episodes, temperature = [generation.episode for generation in sampled], sampled[0].sampling.temperature
    assert_close(logps, expected_logps(module, episodes, temperature))


def assert_samples_as_stock(model, prompts=PROMPTS, size=3, length=7, engines=None):
    sampled = engine_for(engines or model, SamplingParams(length, (END,), 0.8)).complete(
        starts(prompts, size)
    )
    assert_sampled_as_stock(model.module, sampled)
    return sampled


def play_turns(engine, wanted, given=(11, 12, 13)):
    """After each end token, an episode is given a few tokens, if they fit, and goes on."""
    episodes = [engine.submit(prompt, key) for prompt, key in wanted]
    while (stopped := engine.collect()) is not None:
        for generation in stopped:
            tokens = given[: 1 + len(generation.ids) % len(given)]
            if len(tokens) < generation.tokens_left:
                engine.extend(generation, tokens)
            else:
                engine.finish(generation)
    return episodes
