"""The corpus benchmark's inputs, and its measurements, each taken in a fresh process."""

import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, count
from pathlib import Path

import numpy as np

from tetherlm.corpus.corpus import open_corpus
from tetherlm.corpus.ingest import ingest
from tetherlm.readers.addresses import is_address


@dataclass
class Workload:
    file: str
    batch_size: int
    tokens: str = ""  # The same tokens as a flat array, for the peers. Records have none.
    dtype: str = "u1"
    context: int = 0
    stride: int = 1


def write_line(path, size):
    """One line of made-up words with a long tail: its vocabulary keeps growing with its size."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        while (left := size - file.tell()) > 0:
            ranks = (random.random(1 << 20) ** -4 % 26**6).astype(np.int64)
            letters = np.full((len(ranks), 7), ord(" "), np.uint8)
            for place in range(6):
                letters[:, place] = ranks // 26**place % 26 + ord("a")
            file.write(letters.tobytes()[:left])
    return str(path)


def write_wide_tokens(path, size):
    """Characters from an alphabet of 20,000, whose ids take two bytes as a language model's do."""
    points = np.random.default_rng(0).integers(0x4E00, 0x4E00 + 20_000, size, np.uint16)
    points.tofile(path.with_suffix(".u2"))
    path.write_text(points.tobytes().decode("utf-16-le"), "utf-8")
    return str(path), str(path.with_suffix(".u2"))


def write_records(path, size):
    """Rows shaped like GSM8K's, of about 550 bytes."""
    words = "what is the sum of all these apples and pears "
    with path.open("w") as file:
        written = 0
        for row in count():
            record = {"question": f"{row} {words * (2 + row % 7)}", "answer": f"{words * 6}\n#### {row}"}
            written += file.write(json.dumps(record) + "\n")
            if written >= size:
                break
    return str(path)


def alone(function, *arguments):
    """Call it in a new interpreter, whose peak memory is then that call's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def import_driver(store):
    if is_address(store):
        import_module("tetherlm.corpus.postgres")


def examples_a_second(epoch, seconds):
    examples, started = 0, time.perf_counter()
    for batch in chain.from_iterable(map(epoch, count())):
        examples += len(batch[1] if isinstance(batch, tuple) else batch)
        if time.perf_counter() - started >= seconds:
            break
    return examples / (time.perf_counter() - started)


def measure_ingest(file, store, tokenizer=None):
    import_driver(store)
    started = time.perf_counter()
    ingest([file], store, tokenizer=tokenizer).close()
    return {"rate": Path(file).stat().st_size / (time.perf_counter() - started), "peak": peak_mib()}


def measure_reading(workload, store, seconds):
    import_driver(store)
    started = time.perf_counter()
    corpus = open_corpus(store)
    view = corpus.windows(workload.context, workload.stride) if workload.tokens else corpus.records()
    view.batches(workload.batch_size, seed=1)[0]
    first = time.perf_counter() - started
    rate = examples_a_second(lambda number: view.batches(workload.batch_size, epoch=number), seconds)
    return {"first": first, "rate": rate, "peak": peak_mib()}


def measure_peer(prepare, workload, folder, url, seconds):
    return {"rate": examples_a_second(prepare(workload, folder, url), seconds)}
