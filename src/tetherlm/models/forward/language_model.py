"""A causal model, run on the fast path or through its stock forward, behind one interface."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tetherlm.models.forward.hook import ForwardPass, Layout
from tetherlm.models.forward.route import OptimizationFailed, Route
from tetherlm.models.forward.trained_tokens import full_weight, plain_layer
from tetherlm.models.forward.tree_layout import TreeLayout
from tetherlm.models.io.adapters import without_peft
from tetherlm.models.io.saving import AuxiliaryFiles
from tetherlm.ops.autograd import take_rows
from tetherlm.ops.episode import Episode
from tetherlm.ops.head import head_logprobs, logprobs
from tetherlm.ops.head_kl import Head, head_kl
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.tree import Branch, TokenTree, shared_tokens
from tetherlm.ops.upload import upload

T = TypeVar("T")

# On the plain path, a sequence joins a batch if padding adds no more than this share to it.
_MOST_PADDING = 0.25


class TokenScores(NamedTuple):
    """Float32, for every sampled token of some episodes, in order. Entropies carry no gradient."""

    logps: Tensor
    entropies: Tensor


class HeadInputs(NamedTuple):
    """A row for each distinct context and next token. `which` has the row of each sampled token, in order."""

    rows: Tensor
    targets: Tensor
    which: Tensor


class LanguageModel:
    """`module` needs `layers.our_forwards` on it. `rollout.check.choose_route` finds its `route`."""

    def __init__(self, module: nn.Module, route: Route) -> None:
        self.module = self.unsharded = module
        self.stock: PreTrainedModel = without_peft(module)
        self.config = self.stock.config.get_text_config()
        self.head: nn.Linear = self.stock.get_output_embeddings()
        self.device: torch.device = self.stock.device
        self.dtype: torch.dtype = self.stock.get_input_embeddings().weight.dtype
        self.layers = [part for part in self.stock.modules() if isinstance(part, GradientCheckpointingLayer)]
        # Shared with a frozen copy, so that the same code always scores both.
        self._routes = [route]

    @property
    def route(self) -> Route:
        return self._routes[-1]

    def fall_back(self, failure: OptimizationFailed) -> None:
        self._routes.append(self.route.without(failure.optimization, str(failure)))

    def frozen_copy(self) -> "LanguageModel":
        """This model as it is now, for a reference. Weights that are not trained are shared, not copied.

        Score with it under `no_grad`: its weights ask for gradients as ours do, to share our compiled layers.
        """
        untrained = [weight for weight in self.module.parameters() if not weight.requires_grad]
        shared = {
            id(part): part
            for weight in untrained
            for part in (weight, getattr(weight, "quant_state", weight))
        }
        frozen = LanguageModel(copy.deepcopy(self.module, shared), self.route)
        frozen._routes = self._routes
        return frozen

    def run(self, work: Callable[[], T]) -> T:
        """Every pass that reads the weights goes through here, which a sharded model needs."""
        return work()

    @property
    def batches_episodes(self) -> bool:
        """Whether one pass may score several episodes."""
        return True

    def gathered_weights(self) -> AbstractContextManager[None]:
        """Inside this, the unsharded model has the current weights, for sampling."""
        return nullcontext()

    def full_tensors(self, names: Sequence[str]) -> dict[str, Tensor]:
        """These weights or buffers, whole and in the compute precision. All processes call this."""
        state = self.module.state_dict()
        return {name: state[name] for name in names}

    def to_save(
        self, files: AuxiliaryFiles, masters: Mapping[str, Tensor]
    ) -> tuple[nn.Module, Mapping[str, Tensor]]:
        """What `save_model` takes."""
        return self.module, masters

    def tree_of(self, branches: Sequence[Branch]) -> TokenTree:
        # Each fork costs a recurrent layer a call of its own, so such a model shares only whole prompts.
        return TokenTree.of(branches, whole_prompts=bool(self.route.states))

    def shared_tokens(self, first: Branch, second: Branch) -> int:
        """How many tokens a pass over both computes only once."""
        return shared_tokens(first, second, bool(self.route.states)) if self.route.fast else 0

    def computed_tokens(self, episodes: Sequence[Episode]) -> int:
        """By one pass over these, padding aside."""
        branches = [episode.branch for episode in episodes]
        return len(self.tree_of(branches)) if self.route.fast else sum(branch.length for branch in branches)

    def score(
        self,
        episodes: Sequence[Episode],
        temperature: float,
        tile: int,
        checkpointing: bool = False,
        keeps_logits: bool = False,
    ) -> TokenScores:
        """About `tile` logits exist at once, unless it `keeps_logits` for the backward pass."""
        rows, targets, which = self.head_inputs(episodes, checkpointing)
        if self.route.fast:
            weight, bias = full_weight(self.head), plain_layer(self.head).bias
            transform = self.transform(temperature)
            scores = head_logprobs(
                rows, weight, bias, targets, transform, tile, self.route.backend, keeps_logits
            )
        else:
            scores = logprobs(self.logits(rows, temperature), targets)
        return TokenScores(*(take_rows(values, which) for values in scores))

    def exact_kl(
        self,
        reference: "LanguageModel",
        episodes: Sequence[Episode],
        temperature: float,
        tile: int,
        checkpointing: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """As `score`, but in place of a log-prob, the KL to `reference` over the whole vocabulary there."""
        with torch.no_grad():
            theirs = reference.head_inputs(list(map(reference._without_padding_ids, episodes)))
        rows, _, which = self.head_inputs(episodes, checkpointing)
        # The models may share contexts in different ways. Any token of our row finds the reference's row.
        tokens = torch.arange(len(which), device=self.device)
        first = tokens.new_zeros(len(rows)).scatter_reduce_(0, which, tokens, "amin", include_self=False)
        their_head = reference._head_for(theirs.rows[theirs.which[first]], temperature)
        kls, entropies = head_kl(self._head_for(rows, temperature), their_head, tile)
        return take_rows(kls, which), take_rows(entropies, which)

    def head_inputs(self, episodes: Sequence[Episode], checkpointing: bool = False) -> HeadInputs:
        """Runs the model up to its output layer. `logits` turns the rows into distributions."""
        targets = np.array([token for episode in episodes for token in episode.sampled_ids])
        if not self.route.fast:
            rows = self.run(lambda: self._stock_logits(episodes, checkpointing))
            return HeadInputs(rows, self._tensor(targets), torch.arange(len(rows), device=self.device))
        tree = self.tree_of([episode.branch for episode in episodes])
        pairs = zip(tree.paths, episodes, strict=True)
        nodes = np.concatenate([path[len(one.prompt_ids) - 1 :][one.sampled_indices] for path, one in pairs])
        vocabulary = plain_layer(self.head).out_features
        distinct, which = np.unique(nodes * vocabulary + targets, return_inverse=True)
        nodes, targets = np.divmod(distinct, vocabulary)
        layout = TreeLayout(tree, self.route.backend, self.device)
        hidden = self.run(lambda: self.hidden(layout.ids, layout.positions, layout, checkpointing))
        return HeadInputs(take_rows(hidden, self._tensor(nodes)), self._tensor(targets), self._tensor(which))

    def logits(self, rows: Tensor, temperature: float = 1.0) -> Tensor:
        return self.transform(temperature)(self.raw_logits(rows) if self.route.fast else rows)

    def raw_logits(self, hidden: Tensor) -> Tensor:
        with ForwardPass(None, native=self.route.native).running():
            return self.head(hidden)

    def transform(self, temperature: float) -> LogitTransform:
        """What is left to do to the output layer's product, or on the plain path to the stock logits."""
        if not self.route.fast:
            return LogitTransform(temperature=temperature)
        factor, divisor = (
            getattr(self.config, name, None) or 1 for name in ("logit_scale", "logits_scaling")
        )
        return LogitTransform(
            factor / divisor, getattr(self.config, "final_logit_softcapping", None), temperature
        )

    def hidden(self, ids: Tensor, positions: Tensor, layout: Layout, checkpointing: bool = False) -> Tensor:
        """`(N, H)`: the output layer's input for N tokens, which `layout` mixes."""
        # A single token would be compiled as a case of its own.
        compiled = self.route.compiled and len(ids) > 1
        with ForwardPass(layout, compiled, checkpointing, self.route.native).running():
            outputs = self.stock.get_decoder()(
                input_ids=ids[None], position_ids=positions[None], use_cache=False
            )
        return outputs[0].squeeze(0)

    def _head_for(self, rows: Tensor, temperature: float) -> Head:
        if not self.route.fast:
            return Head(rows, None, None, self.transform(temperature))
        return Head(rows, full_weight(self.head), plain_layer(self.head).bias, self.transform(temperature))

    def _without_padding_ids(self, episode: Episode) -> Episode:
        """A model with a longer table can sample an id that is no token. This one reads it as its last."""
        last = self.config.vocab_size - 1
        if max(episode.prompt_ids + episode.completion_ids) <= last:
            return episode
        prompt, completion = (
            [min(one, last) for one in ids] for ids in (episode.prompt_ids, episode.completion_ids)
        )
        return Episode(prompt, completion, episode.mask)

    def _stock_logits(self, episodes: Sequence[Episode], checkpointing: bool) -> Tensor:
        """Padding goes at the end, where no real token of a causal model can see it."""
        trims = "logits_to_keep" in inspect.signature(self.stock.forward).parameters
        logits: dict[int, Tensor] = {}
        for members in self._padded_batches(episodes):
            branches = [episodes[index].branch for index in members]
            width = branches[0].length
            ids = self._tensor(
                np.array([(*one.prompt, *one.rest, *[0] * (width - one.length)) for one in branches])
            )
            wanted = {"logits_to_keep": width + 1 - min(len(one.prompt) for one in branches)} if trims else {}
            with ForwardPass(None, checkpointing=checkpointing).running():
                batch = self.stock(
                    input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **wanted
                )
            for index, own in zip(members, batch.logits.unbind(), strict=True):
                first = len(episodes[index].prompt_ids) - 1 - (width - len(own))
                logits[index] = own.index_select(
                    0, self._tensor(np.array(episodes[index].sampled_indices) + first)
                )
        return torch.cat([logits[index] for index in range(len(episodes))])

    def _padded_batches(self, episodes: Sequence[Episode]) -> Iterator[list[int]]:
        """Episodes of like length, the longest first."""
        lengths = [episode.branch.length for episode in episodes]
        stretch = 1 + _MOST_PADDING * self.route.pads
        members: list[int] = []
        for index in sorted(range(len(episodes)), key=lambda index: -lengths[index]):
            if members and lengths[index] * stretch < lengths[members[0]]:
                yield members
                members = []
            members.append(index)
        yield members

    def _tensor(self, values: np.ndarray) -> Tensor:
        return upload(values, self.device)
