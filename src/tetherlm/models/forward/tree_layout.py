"""The layout of a pass over a token tree."""

from functools import cached_property

import torch
from torch import Tensor

from tetherlm.models.forward.hook import Mixer
from tetherlm.models.forward.recurrent import ChainSchedule
from tetherlm.ops.attention import AttentionOptions, TreeMask
from tetherlm.ops.backend import Backend
from tetherlm.ops.tree import TokenTree


class TreeLayout:
    """It keeps nothing from layer to layer, so checkpointing may run a layer again."""

    def __init__(self, tree: TokenTree, backend: Backend, device: torch.device) -> None:
        self.ids, self.positions = (torch.tensor(part, device=device) for part in (tree.ids, tree.positions))
        self._tree, self._backend, self._visibility = tree, backend, TreeMask.of(tree)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return self._backend.tree_attention(query, key, value, self._visibility, options)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return self._schedule.run(mixer, hidden)[0]

    @cached_property
    def _schedule(self) -> ChainSchedule:
        return ChainSchedule(self._tree.chains(), self.ids.device, every_state=False)
