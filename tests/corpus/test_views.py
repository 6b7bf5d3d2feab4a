import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import DataLoader

from tests.corpus.samples import (
    distinct_characters,
    numbered_records,
    numbered_view,
    numbers,
    random_text,
    write_jsonl,
)
from tetherlm.corpus import records
from tetherlm.corpus.arrays import _checksum
from tetherlm.corpus.corpus import Corpus
from tetherlm.corpus.ingest import ingest, spool_records, spool_text
from tetherlm.corpus.manifest import BLOCK_ITEMS, Manifest
from tetherlm.errors import InputError


@pytest.fixture(params=["windows", "records"])
def view_of(request, store, tmp_path):
    return lambda count: numbered_view(request.param, count, store, tmp_path)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """Three ingests, so that windows cross short blocks as well as whole ones."""
    store, ids = tmp_path_factory.mktemp("letters"), []
    for seed, size in enumerate([BLOCK_ITEMS + 5, 3, 2 * BLOCK_ITEMS - 1]):
        corpus = ingest(store=store, texts=[random_text(size, seed)], append=True)
        ids += [*corpus.encode(random_text(size, seed)), corpus.end_id]
    return corpus, np.array(ids)


def test_the_first_window_of_abcd(store):
    corpus = ingest(store=store, texts=["abcd"])
    features, labels = next(corpus.windows(3).in_order(1))
    assert [corpus.vocabulary[token] for token in features[0]] == ["a", "b", "c"]
    assert corpus.decode(labels) == "d"
    assert (len(corpus), len(corpus.windows(3))) == (5, 2)
    assert features.dtype == labels.dtype == np.int64


def table(batches):
    return np.concatenate([np.column_stack(batch) for batch in batches])


def sorted_rows(rows):
    return np.sort(rows.astype(np.uint8).view(f"S{rows.shape[1]}")[:, 0])


@given(
    st.integers(1, 40), st.integers(1, 9) | st.integers(10, 60_000), st.integers(50, 5000), st.integers(1, 4)
)
def test_windows_are_those_of_numpy(letters, context, stride, batch_size, runs_per_buffer):
    corpus, ids = letters
    expected = sliding_window_view(ids, context + 1)[::stride]
    windows = corpus.windows(context, stride)
    windows.run_length, windows.runs_per_buffer = max(1, 3000 // stride), runs_per_buffer
    assert len(windows) == len(expected)
    assert np.array_equal(table(windows.in_order(batch_size)), expected)
    assert np.array_equal(sorted_rows(table(windows.batches(batch_size))), sorted_rows(expected))
    assert np.isin(sorted_rows(table([windows.sample(min(50, len(windows)))])), sorted_rows(expected)).all()


def test_a_context_as_long_as_the_corpus_gives_one_window_and_a_longer_none(letters):
    corpus, ids = letters
    assert np.array_equal(table(corpus.windows(len(ids) - 1).batches(4)), [ids])
    assert len(corpus.windows(len(ids))) == len(corpus.windows(len(ids)).batches(4)) == 0


def test_partitions_serve_each_example_once(view_of):
    view = view_of(1000)
    for count in 1, 7, 1000:
        partitions = view.partitions(count)
        parts = [numbers(part) for part in partitions]
        assert len(partitions) == len(parts) == count
        assert sorted(number for part in parts for number in part) == list(range(1000))
        assert max(map(len, parts)) - min(map(len, parts)) <= 1
        assert numbers(partitions[count - 1]) == numbers(partitions[-1]) == parts[-1]
        assert count == 1000 or all(part != sorted(part) for part in parts)
        with pytest.raises(IndexError):
            partitions[count]


def test_resuming_serves_exactly_the_rest_and_the_next_epoch_is_whole(view_of):
    view = view_of(10_000)
    epoch = numbers(*view.batches(100, seed=5))
    assert sorted(epoch) == list(range(10_000))
    assert numbers(*view.batches(64, seed=5, start=3000)) == epoch[3000:]
    assert len(view.batches(100, seed=5, start=10_000)) == 0
    following = numbers(*view.batches(100, seed=5, epoch=1))
    assert following != epoch and sorted(following) == sorted(epoch)


@given(st.integers(1, 300), st.integers(1, 20), st.integers(1, 5), st.data())
def test_order_depends_on_neither_batch_size_nor_ranks(size, batch_size, world_size, data):
    view = numbered_records(size)
    view.run_length, view.runs_per_buffer = 7, 3
    start = data.draw(st.integers(0, size))
    ranks = [
        view.batches(batch_size, start=start, rank=rank, world_size=world_size) for rank in range(world_size)
    ]
    steps = zip(*ranks, strict=True)
    assert numbers(*(batch for step in steps for batch in step)) == numbers(*view.batches(size))[start:]


def test_two_ranks_take_equal_steps_over_five_rows(view_of):
    view = view_of(5)
    ranks = [[numbers(batch) for batch in view.batches(2, rank=rank, world_size=2)] for rank in (0, 1)]
    assert [list(map(len, batches)) for batches in ranks] == [[2, 1], [2, 0]]
    assert sorted(number for batches in ranks for batch in batches for number in batch) == list(range(5))


def test_batches_may_be_read_in_any_order():
    view = numbered_records(500)
    view.run_length, view.runs_per_buffer = 7, 3
    batches = view.batches(9)
    forward = list(batches)
    assert list(reversed(batches)) == forward[::-1]
    assert list(batches[3::5]) == forward[3::5]


def test_a_data_loader_with_workers_serves_each_row_once(view_of):
    view = view_of(8)
    loaded = DataLoader(view.batches(1), batch_size=None, num_workers=2, collate_fn=numbers)
    served = [number for batch in loaded for number in batch]
    assert sorted(served) == list(range(8))
    assert served == numbers(*view.batches(3))  # The parent still reads.


def test_held_out_rows_are_never_trained_on():
    train, held_out = numbered_records(10).split(0.4)
    for epoch in range(3):
        assert sorted(numbers(*train.batches(4, epoch=epoch))) == [0, 1, 2, 3, 4, 5]
        assert sorted(numbers(*held_out.batches(4, epoch=epoch))) == [6, 7, 8, 9]
    assert sorted(numbers(held_out.sample(4))) == numbers(held_out.in_order()) == [6, 7, 8, 9]


@pytest.mark.parametrize("stride", [1, 2, 5])
def test_no_token_is_on_both_sides_of_a_split(store, stride):
    train, held_out = ingest(store=store, texts=[distinct_characters(99)]).windows(3, stride).split(0.4)
    assert table(train.batches(7)).max() - 2 < 60
    assert table(held_out.in_order(7))[0].tolist() == [62, 63, 64, 65]
    assert not set(table(train.batches(7)).flat) & set(table([held_out.sample(len(held_out))]).flat)
    assert len(train.split(0)[0]) == len(train) and not list(train.split(0)[1].batches(3))


def test_seed_and_epoch_do_not_add_up(view_of):
    view = view_of(2000)
    one, other = (np.array(numbers(*view.batches(500, seed, epoch))) for seed, epoch in [(1, 1), (2, 0)])
    assert (one == other).mean() < 0.01
    assert one.tolist() == numbers(*view.batches(500, seed=1, epoch=1))


def test_a_sample_is_uniform_and_a_partition_is_spread(tmp_path):
    view = numbered_view("windows", 50_000, tmp_path / "store", tmp_path)
    sample = np.array(numbers(view.sample(5000, seed=1)))
    assert len(set(sample)) == 5000
    assert np.abs(np.bincount(sample // 5000) - 500).max() < 90
    assert len(set(sample[:100] // view.run_length)) > 90  # Not confined to one buffer.
    view.runs_per_buffer = 256
    for partition in view.partitions(50):
        assert len(set(np.array(numbers(partition)) // 5000)) == 10


class Zeros:
    """A corpus of any length, which counts the blocks read."""

    name = "zeros"

    def __init__(self, blocks):
        self.manifest = Manifest("0", "char", {"tokens": [blocks * BLOCK_ITEMS]}, vocabulary_size=2)
        self.blocks_read = 0

    def get(self, array, numbers):
        self.blocks_read += len(numbers)
        return [bytes(BLOCK_ITEMS) + _checksum(bytes(BLOCK_ITEMS), "0", array, number) for number in numbers]


@pytest.mark.parametrize("examples", [10**9, 10**14])
def test_a_first_batch_reads_one_buffer_whatever_the_size(examples):
    snapshot = Zeros(examples // BLOCK_ITEMS + 1)
    batches = Corpus(snapshot).windows(3).batches(4096, start=examples // 2)
    assert batches[0][0].shape == (4096, 3)
    assert 500 < snapshot.blocks_read < 800


def test_asking_for_batches_at_each_step_reads_the_buffer_once():
    snapshot = Zeros(10)
    windows = Corpus(snapshot).windows(3)
    for start in range(0, 50, 5):
        windows.batches(5, start=start)[0]
    assert snapshot.blocks_read == 10


def test_every_back_end_gives_the_same_batches(postgres_store, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(random_text(100_000))
    corpora = [ingest([text], tmp_path / "text"), ingest([text], postgres_store), spool_text([text])]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert len({table(corpus.windows(5, 2).batches(999, seed=3)).tobytes() for corpus in corpora}) == 1

    rows = [{"row": row, "prompt": random_text(row % 90)} for row in range(3000)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    corpora = [
        ingest([path], tmp_path / "rows"),
        ingest([path], postgres_store, replace=True),
        spool_records(("a location of quite another length" * 9, row) for row in rows),
    ]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert len({tuple(numbers(*corpus.records().batches(99, seed=3))) for corpus in corpora}) == 1


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.tuples(st.text(), st.dictionaries(st.text(), JSON, max_size=3)), min_size=1, max_size=8))
def test_records_come_back_with_their_types_and_locations(rows):
    view = spool_records(rows).records()
    expected = [(row, *located) for row, located in enumerate(rows)]
    assert repr(list(view.located().in_order())) == repr(expected)
    assert repr(sorted(view.located().batches(8)[0])) == repr(sorted(view.located().sample(len(rows))))
    assert sorted(view.located().sample(len(rows))) == expected
    assert view.batches(8)[0] == [record for _, _, record in view.located().batches(8)[0]]


def test_records_too_large_to_buffer_come_in_the_same_order(monkeypatch):
    rows = [("", {"row": row, "text": "x" * (1_500_000 if row % 7000 == 0 else 9)}) for row in range(20_000)]
    corpus = spool_records(rows)
    buffered = list(corpus.records().batches(5000))
    monkeypatch.setattr(records, "LARGEST_BUFFER", 1000)
    assert list(corpus.records().batches(5000)) == buffered
    assert list(corpus.records().in_order()) == [record for _, record in rows]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda view: view.batches(0), "batch_size is 0"),
        (lambda view: view.batches(2.5), "batch_size is 2.5"),
        (lambda view: view.batches(2, start=11), "start is 11.*from 0 to 10"),
        (lambda view: view.batches(2, rank=2, world_size=2), "rank is 2"),
        (lambda view: view.batches(2, epoch=-1), "epoch is -1"),
        (lambda view: view.batches(2, seed=None), "seed is None"),
        (lambda view: view.sample(11), "size is 11.*to 10"),
        (lambda view: view.partitions(11), "partitions is 11"),
        (lambda view: view.split(10), "hold out is 10"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call(numbered_records(10))
