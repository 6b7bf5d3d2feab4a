"""Small corpora whose examples say where they came from."""

import json

import numpy as np

from tetherlm.corpus.ingest import ingest, spool_records


def distinct_characters(count):
    """Ingested as characters, the token at position i has id i + 2."""
    return "".join(map(chr, range(0x10000, 0x10000 + count)))


def random_text(count, seed=0):
    return np.random.default_rng(seed).integers(97, 123, count, np.uint8).tobytes().decode()


def numbered_records(count):
    return spool_records((f"line {row + 1}", {"row": row}) for row in range(count)).records()


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def numbered_view(kind, count, store, folder):
    """`count` examples, in runs and buffers small enough that an epoch crosses many."""
    if kind == "windows":
        view = ingest(store=store, texts=[distinct_characters(count + 2)]).windows(3)
    else:
        view = ingest(
            [write_jsonl(folder / "rows.jsonl", ({"row": row} for row in range(count)))], store
        ).records()
    view.run_length, view.runs_per_buffer = 23, 16
    return view


def numbers(*batches):
    """The numbers of the examples in these batches of `numbered_view`."""
    found = []
    for batch in batches:
        found += (batch[0][:, 0] - 2).tolist() if isinstance(batch, tuple) else [row["row"] for row in batch]
    return found


def all_tokens(corpus):
    batches = list(corpus.windows(1).in_order(1 << 16))
    return [int(batches[0][0][0, 0]), *np.concatenate([labels for _, labels in batches]).tolist()]


def text_of(corpus):
    return corpus.decode(all_tokens(corpus))
