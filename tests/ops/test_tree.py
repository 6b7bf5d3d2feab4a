from hypothesis import given
from hypothesis import strategies as st

from tetherlm.ops.tree import Branch, TokenTree

TOKENS = st.integers(0, 2)
BRANCHES = st.lists(
    st.builds(
        Branch, st.lists(TOKENS, min_size=1, max_size=4).map(tuple), st.lists(TOKENS, max_size=4).map(tuple)
    ),
    min_size=1,
    max_size=6,
)


def test_a_tree_on_literal_numbers():
    tree = TokenTree.of([Branch((7, 8), (2, 3)), Branch((9,)), Branch((7, 8), (1,))])
    assert tree.ids.tolist() == [7, 8, 1, 2, 3, 9]
    assert tree.positions.tolist() == [0, 1, 2, 2, 3, 0]
    assert tree.ends.tolist() == [5, 5, 3, 5, 5, 6]
    assert [path.tolist() for path in tree.paths] == [[0, 1, 3, 4], [5], [0, 1, 2]]
    assert tree.chains() == [(0, 2, None, True), (2, 3, 0, False), (3, 5, 0, False), (5, 6, None, False)]


@given(BRANCHES, st.booleans())
def test_each_node_sees_exactly_its_own_prefix(branches, whole_prompts):
    tree = TokenTree.of(branches, whole_prompts)
    for branch, path in zip(branches, tree.paths, strict=True):
        assert tuple(tree.ids[path]) == branch.prompt + branch.rest
        for position, node in enumerate(path):
            assert tree.positions[node] == position
            assert [one for one in range(len(tree)) if one <= node < tree.ends[one]] == list(
                path[: position + 1]
            )


@given(BRANCHES)
def test_each_distinct_prefix_comes_once(branches):
    sequences = [branch.prompt + branch.rest for branch in branches]
    assert len(TokenTree.of(branches)) == len(
        {ids[: end + 1] for ids in sequences for end in range(len(ids))}
    )
    prompts = {branch.prompt for branch in branches}
    assert len(TokenTree.of(branches, True)) == sum(map(len, prompts)) + sum(
        len(one.rest) for one in branches
    )


@given(BRANCHES, st.booleans())
def test_a_chain_and_its_ancestors_are_its_last_nodes_prefix(branches, whole_prompts):
    tree = TokenTree.of(branches, whole_prompts)
    chains = tree.chains()

    def nodes(index):
        start, end, parent, _ = chains[index]
        return ([] if parent is None else nodes(parent)) + list(range(start, end))

    for index, chain in enumerate(chains):
        assert nodes(index) == [one for one in range(chain.end) if tree.ends[one] >= chain.end]
        assert chain.forks == any(other.parent == index for other in chains)
