"""The layout of a pass over a token tree."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tetherlm.models.forward.hook import Mixer
from tetherlm.models.forward.recurrent import ChainSchedule
from tetherlm.ops.attention import AttentionOptions, TreeMask, flex_padding
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.tree import TokenTree
from tetherlm.ops.upload import upload


class TreeLayout:
    """It keeps nothing from layer to layer, so checkpointing may run a layer again."""

    def __init__(self, tree: TokenTree, backend: Backend, device: torch.device) -> None:
        # Padding here, once, saves FlexAttention a copy of the queries, keys and values in every layer.
        tree = _with_padding(tree, padding_tokens(len(tree), backend, device))
        self.ids, self.positions = upload(tree.ids, device), upload(tree.positions, device)
        self._tree, self._backend, self._mask = tree, backend, TreeMask.of(tree)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return self._backend.tree_attention(query, key, value, self._mask, options)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return self._schedule.run(mixer, hidden)[0]

    @cached_property
    def _schedule(self) -> ChainSchedule:
        return ChainSchedule(self._tree.chains(), self.ids.device, every_state=False)


def padding_tokens(tokens: int, backend: Backend, device: torch.device) -> int:
    """How many a pass over `tokens` computes besides."""
    uses_flex = device.type == "cuda" and backend.tree_attention is not PYTORCH.tree_attention
    return flex_padding(tokens) if uses_flex else 0


def _with_padding(tree: TokenTree, count: int) -> TokenTree:
    """The padding is one more branch, which no path reaches and no other token sees."""
    ids, positions = np.pad(tree.ids, (0, count), "edge"), np.pad(tree.positions, (0, count))
    return TokenTree(ids, positions, np.pad(tree.ends, (0, count), constant_values=len(ids)), tree.paths)
