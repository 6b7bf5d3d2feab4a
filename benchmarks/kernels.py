"""Times each GPU kernel beside its plain twin on a GPU, at the shapes of the `gpu` workload.

    python -m benchmarks.kernels
    python -m benchmarks.kernels --prompts 4 --prompt-tokens 4096    # `gpu-long`

The model's shape is Qwen2.5-0.5B's, in bfloat16. Attention is timed for one layer and the head for one tile,
each from a cold L2 cache. `Difference` is the largest gap between the twins' results, over the largest value.
A decode step runs in a CUDA graph; here it does not, so its two kernels' times can include Python's launches.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tetherlm.ops.attention import AttentionOptions, TreeMask
from tetherlm.ops.backend import PYTORCH, Backend
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.logits import LogitTransform
from tetherlm.ops.tree import Branch, TokenTree

HEADS, KEY_HEADS, WIDTH, VOCABULARY = 14, 2, 64, 151_936
TILE_COLUMNS = 2048
DEVICE = "cuda"
OPTIONS, TRANSFORM = AttentionOptions(WIDTH**-0.5), LogitTransform()

Operation = Callable[[Backend], Sequence[Tensor]]
Cases = Iterator[tuple[str, Operation]]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def scoring(prompts: int, samples: int, prompt_tokens: int, new_tokens: int) -> Cases:
    tree = TokenTree.of(
        [
            Branch((row,) * prompt_tokens, (place,) * new_tokens)
            for row in range(prompts)
            for place in range(samples)
        ]
    )
    grad = noise(len(tree), HEADS, WIDTH)
    inputs = [noise(len(grad), heads, WIDTH).requires_grad_() for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    visibility = TreeMask.of(tree)

    def forward(backend: Backend) -> list[Tensor]:
        return [backend.tree_attention(*inputs, visibility, OPTIONS)]

    yield "tree_attention", torch.no_grad()(forward)
    yield "  with backward", lambda backend: torch.autograd.grad(forward(backend), inputs, grad)


def decoding(prompts: int, samples: int, prompt_tokens: int, new_tokens: int) -> Cases:
    slots = torch.arange(prompts * samples, device=DEVICE)
    places = torch.full_like(slots, new_tokens // 2)
    cache = LayerCache(
        *noise(2, prompts, KEY_HEADS, prompt_tokens, WIDTH),
        *noise(2, len(slots), KEY_HEADS, new_tokens, WIDTH),
    )
    rows = DecodeRows(slots, places, torch.full_like(slots, prompt_tokens), slots.view(prompts, samples))
    new = [noise(len(slots), heads, WIDTH) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    yield "decode_attention", lambda backend: [backend.decode_attention(*new, cache, rows, OPTIONS)]
    raw = noise(len(slots), VOCABULARY)
    yield "sample", lambda backend: backend.sample(raw, slots, places, TRANSFORM)


def head(tokens: int) -> Cases:
    raw, grad = noise(tokens, TILE_COLUMNS), noise(tokens).float()
    targets = torch.randint(VOCABULARY, (tokens,), device=DEVICE)
    yield "tile_sums", lambda backend: [backend.tile_sums(raw, targets, TRANSFORM)]
    logsumexp = raw.float().logsumexp(1)
    yield "tile_gradient", lambda backend: [backend.tile_gradient(raw, targets, logsumexp, grad, TRANSFORM)]


def difference(operation: Operation, kernels: Backend) -> float:
    # The plain twin goes first, since a kernel may overwrite its input.
    pairs = zip(operation(PYTORCH), operation(kernels), strict=True)
    return max(((ours - plain).abs().max() / plain.abs().max()).item() for plain, ours in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in {"prompts": 16, "samples": 8, "prompt-tokens": 256, "new-tokens": 256}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    sizes = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU, and PyTorch finds none.")
    from triton.testing import do_bench

    from tetherlm.ops.kernels import GPU

    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    print(f"{'Operation':<18}{'Plain, us':>12}{'Kernel, us':>12}{'Speed-up':>10}{'Difference':>12}")
    tokens = sizes.prompts * sizes.samples * sizes.new_tokens
    for cases in (scoring(**vars(sizes)), decoding(**vars(sizes)), head(tokens)):
        for name, operation in cases:
            gap = difference(operation, GPU)
            plain, ours = (1000 * do_bench(partial(operation, backend)) for backend in (PYTORCH, GPU))
            print(f"{name:<18}{plain:>12.1f}{ours:>12.1f}{plain / ours:>9.1f}x{gap:>12.1e}", flush=True)


if __name__ == "__main__":
    main()
