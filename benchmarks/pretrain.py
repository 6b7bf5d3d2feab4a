"""Held-out loss, seconds and peak memory of `tetherlm pretrain`: python -m benchmarks.pretrain TEXT [FLAG...]

The time is the whole command's, from its start to its exit. Beside it is a count model on the same tokens and
the same held-out tail, for corpora that fit in memory.
"""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tetherlm.corpus.ingest import spool_text

_LARGEST_COUNTED = 5_000_000
_DISCOUNT = 0.75


def kneser_ney_loss(train: list[int], held_out: list[int], context: int, vocabulary: int) -> float:
    """Interpolated, in nats a token."""

    def windows(ids: list[int]) -> Counter:
        return Counter(zip(*(ids[start:] for start in range(context + 1)), strict=False))

    orders = [windows(train)]
    for _ in range(context):
        orders.append(Counter(gram[1:] for gram in orders[-1]))
    tables = []
    for counts in reversed(orders):
        totals = Counter()
        for gram, count in counts.items():
            totals[gram[:-1]] += count
        tables.append((counts, totals, Counter(gram[:-1] for gram in counts)))

    def chance(gram: tuple[int, ...]) -> float:
        value = 1 / vocabulary
        for length, (counts, totals, kinds) in enumerate(tables, 1):
            tail = gram[-length:]
            if total := totals[tail[:-1]]:
                value = (max(counts[tail] - _DISCOUNT, 0) + _DISCOUNT * kinds[tail[:-1]] * value) / total
        return value

    tested = windows(held_out)
    return -sum(count * math.log(chance(gram)) for gram, count in tested.items()) / tested.total()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tetherlm", "pretrain", "--output-dir", folder, "--corpus"]
        started = time.perf_counter()
        subprocess.run([*command, *sys.argv[1:]], check=True, capture_output=True)
        seconds, record = time.perf_counter() - started, json.loads(Path(folder, "run.json").read_text())
    loss, settings = record["result"]["metrics"]["held_out_loss"], record["settings"]
    print(f"tetherlm: {loss:.4f} nats a token, {seconds:.0f} s, {record['peak_memory'] / 2**20:.0f} MiB")
    if Path(sys.argv[1]).stat().st_size <= _LARGEST_COUNTED and settings["model"] == "ngram":
        with spool_text(
            sys.argv[1], **{key: settings[key] for key in ("tokenizer", "terminator", "vocab_size")}
        ) as corpus:
            parts = corpus.windows(1).split(settings["held_out"])
            train, held_out = (next(part.in_order(len(part)))[1].tolist() for part in parts)
            counted = kneser_ney_loss(train, held_out, settings["context"], len(corpus.vocabulary))
        print(f"Kneser-Ney: {counted:.4f}")


if __name__ == "__main__":
    main()
