"""Running scripts in several CPU processes, on the loopback interface."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

from tests.processes import start, status_of
from tests.scenarios import stop_after, train
from tests.tuning import digit_share

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
# A reward's random numbers follow its batch, and bfloat16's rounding the micro-batches: neither is used here.
PLAIN = {"ngram": {}, "reuse": {"reward": digit_share, "dtype": "float32"}}
# Four steps reach the second epoch.
PLAIN |= {name: {"reward": digit_share, "max_steps": 4} for name in ("grpo", "lora", "stale")}
PLAIN |= {name: {"max_steps": 3} for name in ("agent", "own-agent", "sft", "dpo", "distill")}
PLAIN["llama"] = {"dtype": "float32", "max_steps": 3}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _rank(rank, count, port, folder, scripts):
    """Runs each script in turn, in the environment that torchrun gives, and writes how each ended."""
    os.environ.update(LOOPBACK, MASTER_PORT=port, WORLD_SIZE=str(count), RANK=str(rank), LOCAL_RANK=str(rank))
    for script, arguments, options in scripts:
        try:
            script(*arguments, **options)
            ending = "finished"
        except BaseException as error:
            ending = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])
        with Path(folder, f"endings-{port}-{rank}").open("a") as file:
            print(json.dumps(ending), file=file)


def in_processes(count, folder, *scripts, statuses=None):
    """For each process, how each script ended."""
    port = free_port()
    processes = [start(_rank, rank, count, port, folder, scripts) for rank in range(count)]
    try:
        assert tuple(map(status_of, processes)) == (statuses or (0,) * count)
    finally:
        for process in processes:
            process.kill()
    files = sorted(folder.glob(f"endings-{port}-*"))
    return [list(map(json.loads, file.read_text().splitlines())) for file in files]


def until(step, *arguments, **options):
    train(*arguments, callback=stop_after(step), **options)


def faulty(completions, trainer_state):
    fault = os.environ.get("FAULT") if os.environ.get("RANK") == "1" else None
    if fault == "raise" and trainer_state.global_step == 1:
        raise KeyError("answer")
    if fault in ("SIGTERM", "SIGKILL") and trainer_state.global_step == 4:
        signal.raise_signal(getattr(signal, fault))
    return digit_share(completions)


def with_fault(fault, *arguments, **options):
    os.environ["FAULT"] = fault
    train(*arguments, reward=faulty, **options)
