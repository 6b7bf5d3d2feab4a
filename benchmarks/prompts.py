"""Time and peak memory of loading prompts, at two sizes: python benchmarks/prompts.py [--quick]

Each load runs in a fresh process, through the reader, the column checks and the store. The check that a run
adds, which tokenizes each prompt, depends on the model and is not included.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tetherlm.prompts.prompt_set import load_prompts
from tetherlm.settings import TaskOptions


def write_prompts(path: Path, count: int, form: str) -> None:
    header, row = {
        "jsonl": ("", json.dumps({"question": "What is %d + 17? Reply with the number.", "answer": "%d"})),
        "csv": ("question,answer\n", "What is %d + 17? Reply with the number.,%d"),
    }[form]
    with path.open("w") as file:
        file.write(header)
        file.writelines(row % (number, number + 17) + "\n" for number in range(count))


def measure(path: Path) -> dict[str, float]:
    options = TaskOptions(prompts=path, reward="number")
    started, cpu_started = time.perf_counter(), time.process_time()
    prompts = load_prompts(path, options, accept=lambda batch: [True] * len(batch))
    loaded, cpu_seconds = time.perf_counter(), time.process_time() - cpu_started
    prompts.batch(16, seed=0, epoch=0, start=0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "prompts": len(prompts),
        "seconds": loaded - started,
        "cpu_microseconds": 1e6 * cpu_seconds / len(prompts),
        "first_batch": time.perf_counter() - loaded,
        "peak": peak / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="20,000 and 200,000, not 1 and 10 million")
    parser.add_argument("--format", choices=["jsonl", "csv"], default="jsonl")
    arguments = parser.parse_args()
    print("| Prompts | File, MiB | Seconds | CPU microseconds a prompt | First batch, s | Peak MiB |")
    print("|---|---|---|---|---|---|")
    results = []
    for count in (20_000, 200_000) if arguments.quick else (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            path = Path(folder) / "prompts"
            write_prompts(path, count, arguments.format)
            result = process.submit(measure, path).result()
            print(
                f"| {result['prompts']:,} | {path.stat().st_size / 2**20:.0f} | {result['seconds']:.1f} "
                f"| {result['cpu_microseconds']:.1f} | {result['first_batch']:.2f} | {result['peak']:.0f} |",
                flush=True,
            )
        results.append(result)
    small, large = results
    print(
        f"\n10x the prompts took {large['seconds'] / small['seconds']:.1f}x the time "
        f"and {large['peak'] / small['peak']:.2f}x the memory."
    )


if __name__ == "__main__":
    main()
