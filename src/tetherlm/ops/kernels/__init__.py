"""GPU twins of the plain operations. Importing this package imports Triton.

Only a model's shape and dtype are compiled in, so new lengths and batch sizes compile nothing.
"""

from tetherlm.ops.backend import Backend
from tetherlm.ops.kernels import decode_attention, decode_layers, flex, logits, sampling

GPU = Backend(
    flex.tree_attention,
    decode_attention.decode_attention,
    sampling.sample,
    logits.tile_sums,
    logits.tile_gradient,
    decode_layers.decode_layers,
)
