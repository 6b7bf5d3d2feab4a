"""Chooses how a model is run, by the load check for scoring and then the one for sampling."""

import logging
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import nn

from tetherlm.errors import InputError
from tetherlm.models.forward.check import (
    PROBE_TILE,
    drop_faulty_kernels,
    failure,
    probe_episodes,
    require_close,
    scoring_route,
)
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.route import Route
from tetherlm.ngram import NgramModel
from tetherlm.ops.backend import Backend
from tetherlm.ops.sampling import sample_key
from tetherlm.rollout.decode_step import check_fused_step
from tetherlm.rollout.engine import Engine
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity

log = logging.getLogger(__name__)

_PLAIN_OPTIMIZATIONS = ("shares_prefill", "pads", "stock_cache")


def choose_route(
    module: nn.Module,
    longest: int,
    kernels: Backend | None = None,
    compiling: bool = False,
    graphs: bool = False,
) -> Route:
    """The fastest way to run sequences of up to `longest` tokens. Each option is tested before use."""
    route = scoring_route(module, longest, kernels, compiling)
    if not route.fast:
        return _plain_sampling(module, route)

    def eager_failure(candidate: Route) -> str | None:
        return _sampling_failure(module, replace(candidate, compiled=False))

    eager = LanguageModel(module, replace(route, compiled=False))
    if route.backend.decode_layers and (reason := failure(partial(check_fused_step, eager))):
        route = route.without("decode_layers", reason)
    if route.kernels:
        route = drop_faulty_kernels(route, eager_failure)
    # Attention's cache is ours and is tested. A recurrent layer's single step is the model's own.
    if route.states and not route.kernels and (reason := eager_failure(route)):
        log.warning("This model takes the plain, slower path: %s.", reason)
        return _plain_sampling(module, Route(reason))
    if route.compiled and (reason := _sampling_failure(module, route)):
        route = route.without("compiled", reason)
    if graphs and route.can_capture:
        route = replace(route, graphs=True)
        if reason := _sampling_failure(module, route):
            route = route.without("graphs", reason)
    return route


def _plain_sampling(module: nn.Module, route: Route) -> Route:
    if isinstance(module, NgramModel) or not (reason := _sampling_failure(module, route)):
        return route
    # Mostly one optimization is at fault, and the others can be kept.
    for optimizations in (
        *((optimization,) for optimization in _PLAIN_OPTIMIZATIONS),
        _PLAIN_OPTIMIZATIONS[:2],
        _PLAIN_OPTIMIZATIONS,
    ):
        if not _sampling_failure(module, reduce(Route.switched_off, optimizations, route)):
            for optimization in optimizations:
                route = route.without(optimization, reason)
            return route
    raise InputError(f"This model cannot be sampled from: {reason}. Give another model.")


def _sampling_failure(module: nn.Module, route: Route) -> str | None:
    return failure(partial(_check_sampling, LanguageModel(module, route)))


@torch.no_grad()
def _check_sampling(model: LanguageModel) -> None:
    """The sampler must see the log-probs that scoring gives."""
    prompts = [episode.prompt_ids for episode in probe_episodes(model)]
    longest = max(map(len, prompts))
    engine = Engine(model).begin(
        SamplingParams(min(5, longest), ()), Capacity(len(prompts), 2, 2, longest, 64)
    )
    sampled = engine.complete((prompt, sample_key(index)) for index, prompt in enumerate(prompts))
    logps = torch.tensor([logp for generation in sampled for logp in generation.logps])
    scored = model.score([generation.episode for generation in sampled], 1.0, PROBE_TILE).logps.cpu()
    require_close("the sampler's log-probs", logps, scored, model.dtype)
