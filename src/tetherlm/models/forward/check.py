"""The load check for scoring: a faster path is taken only after it has matched the stock forward."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tetherlm.errors import InputError
from tetherlm.models.forward.hook import Mixer, UnsupportedModel, attention_set_to
from tetherlm.models.forward.language_model import LanguageModel
from tetherlm.models.forward.route import Route, StateShapes, reason_of
from tetherlm.models.forward.trained_tokens import plain_layer
from tetherlm.models.forward.tree_layout import TreeLayout
from tetherlm.ngram import NgramModel
from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.episode import Episode
from tetherlm.ops.head import logprobs
from tetherlm.ops.kernel_check import AttentionShape, KernelCheck
from tetherlm.ops.native.backend import CPU
from tetherlm.ops.tree import TokenTree

log = logging.getLogger(__name__)

PROBE_TILE = 2**20
_LARGE_LOGIT = 200


def scoring_route(module: nn.Module, longest: int, kernels: Backend | None, compiling: bool) -> Route:
    """The fastest route whose scores match the stock forward's, for up to `longest` tokens a sequence."""
    model = LanguageModel(module, Route())
    if isinstance(model.stock, NgramModel):
        return Route("an n-gram model has no attention")
    routes: list[Route] = []
    if reason := failure(lambda: routes.append(_fast_route(model, longest))):
        return _plain_route(module, reason, longest)
    route = routes[0]
    if kernels:
        route = _compare_kernels(LanguageModel(module, route.with_kernels(kernels, native=kernels is CPU)))
        route = drop_faulty_kernels(route, partial(_scoring_failure, module))
    if compiling:
        route = replace(route, compiled=True)
        if reason := _scoring_failure(module, route):
            route = route.without("compiled", reason)
    return route


def drop_faulty_kernels(route: Route, failure_of: Callable[[Route], str | None]) -> Route:
    """`route` if it passes a check of the whole model, or else without the one kernel at fault, or all."""
    if not (reason := failure_of(route)):
        return route
    for name in route.kernels:
        if not failure_of(route.switched_off(name)):
            return route.without(name, reason)
    log.warning("Running without kernels, which is slower: %s.", reason)
    return replace(route, backend=PYTORCH, native=False)


def failure(check: Callable[[], object]) -> str | None:
    """Why `check` failed, or None. A model or compiler may raise anything; only memory is not its fault."""
    try:
        check()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return reason_of(error)
    return None


def require_close(what: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Through a whole model, bfloat16 rounds so much that only `ops.kernel_check` can judge a kernel."""
    error = ((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-12)).item()
    if not error <= (1e-3 if dtype == torch.float32 else 0.15):
        raise UnsupportedModel(f"{what} differ from the stock forward's by {error:.1%}")


def probe_episodes(
    model: LanguageModel, lengths: Sequence[Sequence[int]] = ((7, 3, 5), (2, 6, 1))
) -> list[Episode]:
    """For each prompt's length, those of its completions. They are cut to fit a small context."""
    generator = torch.Generator().manual_seed(0)
    longest = max(1, (getattr(model.config, "max_position_embeddings", None) or 2**20) // 2)

    def ids(length: int) -> list[int]:
        count = min(length, longest)
        return torch.randint(min(model.config.vocab_size, 2000), (count,), generator=generator).tolist()

    groups = [list(map(ids, group)) for group in lengths]
    return [Episode(prompt, completion) for prompt, *completions in groups for completion in completions]


class _ShapeRecorder(TreeLayout):
    """Notes the shape of each layer that it serves."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        super().__init__(tree, PYTORCH, device)
        self.attention: list[AttentionShape] = []
        self.states: list[StateShapes] = []
        self._stored: list[tuple[Tensor, Tensor]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        same = (key.is_set_to(keys) and value.is_set_to(values) for keys, values in self._stored)
        keys_of = next((index for index, found in enumerate(same) if found), None)
        sizes = query.shape[1], key.shape[1], key.shape[2], value.shape[2]
        self.attention.append(AttentionShape(*sizes, *options[:3], options.sinks is not None, keys_of))
        self._stored.append((key, value))
        return super().attend(query, key, value, options)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        state = mixer(hidden[None, :2], {})[1]
        self.states.append({name: (values.shape[1:], values.dtype) for name, values in state.items()})
        return super().mix(mixer, hidden)


@torch.no_grad()
def _fast_route(model: LanguageModel, longest: int) -> Route:
    if type(plain_layer(model.head)) is not nn.Linear:
        raise UnsupportedModel("its output layer is not a plain linear one")
    if short := _longrope_threshold(model.config, longest):
        raise UnsupportedModel(f"it encodes all positions differently once a sequence passes {short} tokens")
    if getattr(model.config, "attn_temperature_tuning", False):
        raise UnsupportedModel("it scales queries by their index in the batch, not by their position")
    episodes, declared = probe_episodes(model), _declared_windows(model.config)
    tree = TokenTree.of([episode.branch for episode in episodes], whole_prompts=True)
    recorder = _ShapeRecorder(tree, model.device)
    every = model.hidden(recorder.ids, recorder.positions, recorder)
    # A layer that mixes tokens by other means makes the hidden states differ. This only names the usual case.
    if not recorder.attention and not recorder.states:
        raise UnsupportedModel("its layers do not use transformers' attention interface")
    # The probe is too short to reach a real window, so that is checked against the config.
    if declared and [layer.window for layer in recorder.attention] != declared:
        raise UnsupportedModel("its sliding window is applied by a mask, not by attention")
    inputs = []
    with _head_input(model, lambda stock_input: inputs.append(stock_input[0])):
        _stock_logits(model, episodes)
    counts = [episode.sampled_count for episode in episodes]
    hidden = torch.cat([every[path[-count:]] for path, count in zip(tree.paths, counts, strict=True)])
    expected = torch.cat([states[-count:] for states, count in zip(inputs, counts, strict=True)]).float()
    # A few dimensions are huge in trained models, and would hide an error in the others.
    size = expected.square().mean(0).sqrt() + 1e-6
    require_close("its hidden states", hidden / size, expected / size, model.dtype)

    amplified = hidden * (_LARGE_LOGIT / model.head(hidden).abs().max().clamp(min=1e-3))
    with _head_input(model, lambda _: amplified[None]):
        logits = model.stock(input_ids=recorder.ids[None, :1], use_cache=False).logits[0]
    require_close("its large logits", model.logits(amplified), logits, model.dtype)
    return Route(attention=tuple(recorder.attention), states=tuple(recorder.states))


@torch.no_grad()
def _plain_route(module: nn.Module, reason: str, longest: int) -> Route:
    model = LanguageModel(module, Route(reason))
    _refuse_unless_causal(model)
    log.warning("This model takes the plain, slower path: %s.", reason)
    if _longrope_threshold(model.config, longest):
        return replace(model.route, pads=False, shares_prefill=False)
    return model.route


def _compare_kernels(model: LanguageModel) -> Route:
    """Its route, without each kernel that fails or differs from its plain twin at this model's shapes."""
    layers = frozenset(layer._replace(keys_of=None) for layer in model.route.attention)
    trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in model.module.parameters())
    kernel_check = KernelCheck(
        layers, len(model.head.weight), model.transform(1.0), model.dtype, model.device, trains
    )

    def check(name: str) -> None:
        if not (error := kernel_check.error(model.route.backend, name)) <= kernel_check.tolerance:
            raise UnsupportedModel(f"it differs from its plain twin by {error:.1%}")

    route = model.route
    for name in model.route.kernels:
        # The fused decode step needs a cache, so the check for sampling compares it.
        if name != "decode_layers" and (reason := failure(partial(check, name))):
            route = route.without(name, reason)
    return route


def _scoring_failure(module: nn.Module, route: Route) -> str | None:
    return failure(partial(_check_scores, LanguageModel(module, route)))


def _check_scores(model: LanguageModel) -> None:
    """Log-probs, and the gradient of the first trained layer, which has passed through every kernel."""
    # A model that also reads images has layers that no text passes through.
    decoder, episodes = set(model.stock.get_decoder().modules()), probe_episodes(model)
    layers = [layer for layer in model.layers if layer in decoder]
    trained = ([weight for weight in layer.parameters() if weight.requires_grad] for layer in layers)
    weights = next(filter(None, trained), [])
    targets = torch.tensor([token for one in episodes for token in one.sampled_ids], device=model.device)

    def gradient(logps: Tensor) -> Tensor:
        parts = torch.autograd.grad(logps.sum(), weights, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    expected = logprobs(_stock_logits(model, episodes).float(), targets)[0]
    with torch.no_grad():
        require_close("the log-probs", model.score(episodes, 1.0, PROBE_TILE).logps, expected, model.dtype)
    if weights and torch.is_grad_enabled():
        actual = model.score(episodes, 1.0, PROBE_TILE).logps
        require_close("the gradients", gradient(actual), gradient(expected), model.dtype)


def _stock_logits(model: LanguageModel, episodes: list[Episode]) -> Tensor:
    # Eager attention is the one that is always complete, but it rounds q.k to the model's precision. In
    # bfloat16 that ruins it for models with large keys, such as Qwen 2.
    capped = getattr(model.config, "attn_logit_softcapping", None)
    precise = model.dtype != torch.float32 and model.stock._supports_sdpa and not capped
    rows = []
    with attention_set_to("sdpa" if precise else "eager"):
        for episode in episodes:
            ids = torch.tensor([episode.branch.prompt + episode.branch.rest], device=model.device)
            rows.append(model.stock(input_ids=ids, use_cache=False).logits[0, -episode.sampled_count :])
    return torch.cat(rows)


@contextmanager
def _head_input(model: LanguageModel, replace: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    with model.head.register_forward_pre_hook(lambda _, inputs: replace(inputs[0])):
        yield


def _longrope_threshold(config: PreTrainedConfig, longest: int) -> int | None:
    """LongRoPE's threshold, if `longest` passes it: the longest sequence of a batch then changes the rest."""
    rope = getattr(config, "rope_parameters", None) or {}
    short = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else longest
    return short if longest > short else None


def _declared_windows(config: PreTrainedConfig) -> list[int | None]:
    """For each attention layer, if the config says that any has a window."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attending = [kind for kind in kinds if "attention" in kind and kind != "linear_attention"]
    if other := set(attending) - {"attention", "full_attention", "sliding_attention"}:
        raise UnsupportedModel(f"it has {min(other)} layers")
    return [window if kind == "sliding_attention" else None for kind in attending] if window else []


def _refuse_unless_causal(model: LanguageModel) -> None:
    ids = probe_episodes(model)[0].prompt_ids
    changed = (*ids[:-1], (ids[-1] + 1) % model.config.vocab_size)
    try:
        logits = model.stock(
            input_ids=torch.tensor([ids, changed], device=model.device), use_cache=False
        ).logits
    except (RuntimeError, ValueError) as error:
        fix = (
            "Upgrade transformers, or give another model"
            if model.dtype == torch.float32
            else "Try --dtype float32"
        )
        raise InputError(f"This model's own forward fails: {reason_of(error)}. {fix}.") from error
    moved = (logits[0] - logits[1]).float().norm(dim=1)
    if len(ids) > 1 and moved[:-1].max() > 0.02 * moved[-1]:
        raise InputError(
            "This model's tokens see later ones, so it cannot generate. Give a causal language model."
        )
