"""Random inputs for the two attention operations, and the textbook's answers."""

import torch
from hypothesis import strategies as st

from tetherlm.ops.attention import AttentionOptions
from tetherlm.ops.decode_attention import DecodeRows, LayerCache
from tetherlm.ops.tree import Branch


def options(heads, longest_window=8):
    sinks = st.none() | st.just(torch.linspace(-1, 2, heads))
    windows = st.none() | st.integers(1, longest_window)
    return st.builds(AttentionOptions, st.just(0.4), windows, st.none() | st.just(1.5), sinks)


def branches(longest):
    """Runs of equal tokens, so that long prefixes are often shared."""
    runs = st.lists(st.tuples(st.integers(0, 1), st.integers(1, longest)), min_size=1, max_size=3)
    ids = runs.map(lambda runs: tuple(token for token, length in runs for _ in range(length)))
    return st.lists(st.builds(Branch, ids), min_size=1, max_size=4)


def textbook(query, key, value, options):
    """`query (heads, D)` against all the keys before it, the last of them its own."""
    seen = slice(-(options.window or len(key)), None)
    key, value = (part[seen].repeat_interleave(len(query) // part.shape[1], 1) for part in (key, value))
    scores = (key * query).sum(-1) * options.scale
    if options.cap:
        scores = options.cap * (scores / options.cap).tanh()
    total = scores.exp().sum(0) + (0 if options.sinks is None else options.sinks.exp())
    return ((scores.exp() / total)[..., None] * value).sum(0)


def decode_inputs(rows, dtype=torch.float32, heads=4, key_heads=2, widths=(8, 4)):
    """`rows` has, for each prompt, its length and the place of each of its rows."""
    torch.manual_seed(len(rows))
    listed = [(prompt, length, place) for prompt, (length, places) in enumerate(rows) for place in places]
    listed = [listed[index] for index in torch.randperm(len(listed))]
    prompts, lengths, places = torch.tensor(listed).T.contiguous()
    group_size = max(len(places) for _, places in rows) + 1
    members = [(prompts == prompt).nonzero()[:, 0].tolist() for prompt in range(len(rows))]
    table = torch.tensor([[-1] * (group_size - len(group)) + group for group in members])
    sizes = [(len(rows), int(lengths.max()) + 1), (len(listed) + 2, int(places.max()) + 2)]
    cache = LayerCache(
        *(torch.randn(n, key_heads, length, width).to(dtype) for n, length in sizes for width in widths)
    )
    shapes = [(heads, widths[0]), (key_heads, widths[0]), (key_heads, widths[1])]
    new = [torch.randn(count, len(listed), width).to(dtype).transpose(0, 1) for count, width in shapes]
    return new, cache, DecodeRows(torch.randperm(len(listed) + 2)[: len(listed)], places, lengths, table)


def decode_rows(longest):
    prompt = st.tuples(st.integers(1, longest), st.lists(st.integers(0, longest), min_size=1, max_size=3))
    return st.lists(prompt, min_size=1, max_size=3)
