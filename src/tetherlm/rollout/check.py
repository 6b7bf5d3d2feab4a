"""Settles how a model is run: scoring's load check, and then the same for sampling."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from tetherlm.errors import InputError
from tetherlm.models.forward.check import PROBE_TILE, failure, probe_episodes, require_close, scoring_route
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.route import Optimization, Route
from tetherlm.ngram import NgramModel
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.sampling import sample_key
from tetherlm.rollout.engine import Engines
from tetherlm.rollout.sampling import SamplingParams
from tetherlm.rollout.scheduler import Capacity

log = logging.getLogger(__name__)

_PLAIN_OPTIMIZATIONS: tuple[Optimization, ...] = ("shares_prefill", "pads", "stock_cache")


def settle_route(
    module: nn.Module,
    longest: int,
    kernels: Backend | None = None,
    compiling: bool = False,
    graphs: bool = False,
) -> Route:
    """The fastest way to run sequences of up to `longest` tokens. Each aid that is offered is tried first."""
    route = scoring_route(module, longest, kernels, compiling)
    if not route.fast:
        return _plain_sampling(module, route)
    # Attention's cache is ours and is tested. A recurrent layer's single step is the model's own.
    eager = replace(route, compiled=False)
    if (route.states or route.backend != PYTORCH) and (reason := _sampling_failure(module, eager)):
        if route.backend != PYTORCH:
            log.warning("Running without kernels, which is slower: %s.", reason)
            return settle_route(module, longest, None, compiling)
        log.warning("This model takes the plain, slower path: %s.", reason)
        return _plain_sampling(module, Route(reason))
    if route.compiled and (reason := _sampling_failure(module, route)):
        route = route.without("compiled", reason)
    # The plain decode attention reads values from the device, which a graph cannot hold.
    if graphs and route.backend.decode_attention is not PYTORCH.decode_attention:
        route = replace(route, graphs=True)
        if reason := _sampling_failure(module, route):
            route = route.without("graphs", reason)
    return route


def _plain_sampling(module: nn.Module, route: Route) -> Route:
    if isinstance(module, NgramModel) or not (reason := _sampling_failure(module, route)):
        return route
    # Mostly one aid is at fault, and the others can be kept.
    for optimizations in (
        *((optimization,) for optimization in _PLAIN_OPTIMIZATIONS),
        _PLAIN_OPTIMIZATIONS[:2],
        _PLAIN_OPTIMIZATIONS,
    ):
        if not _sampling_failure(module, replace(route, **dict.fromkeys(optimizations, False))):  # type: ignore[arg-type]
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
    engine = Engines(model).new(
        SamplingParams(min(5, longest), ()), Capacity(len(prompts), 2, 2, longest, 64)
    )
    sampled = engine.complete((prompt, sample_key(place)) for place, prompt in enumerate(prompts))
    logps = torch.tensor([logp for live in sampled for logp in live.logps])
    scored = model.score([live.episode for live in sampled], 1.0, PROBE_TILE).logps.cpu()
    require_close("the sampler's log-probs", logps, scored, model.dtype)
