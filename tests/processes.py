"""Real processes that start at once, being forks of a server that has imported torch."""

import gc
import itertools
import logging
import math
import multiprocessing
import os
import runpy
import signal
import sys
import time

from tests.scenarios import train

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "pytest",
        "peft",
        "openai.resources.chat",
        "starlette.applications",
        "uvicorn",
        "tetherlm.api",
        "tetherlm.cli.main",
        "tetherlm.jobs.distill.setup",
        "tetherlm.jobs.dpo.setup",
        "tetherlm.jobs.grpo.setup",
        "tetherlm.jobs.pretrain.setup",
        "tetherlm.jobs.sft.setup",
        "tetherlm.trainer.sharded",
        "torch.distributed.checkpoint",
        "torch.distributed.optim",
        "transformers.models.llama.modeling_llama",
    ]
)


def _run(target, *arguments, **keywords):
    gc.freeze()  # A collection would copy the whole inherited heap.
    gc.set_threshold(50_000, 20, 20)
    target(*arguments, **keywords)


def start(target, *arguments, **keywords):
    process = FORKS.Process(target=_run, args=(target, *arguments), kwargs=keywords)
    process.start()
    return process


def status_of(process, seconds=120):
    process.join(seconds)
    if process.is_alive():
        process.kill()
        raise AssertionError("the process hangs")
    return process.exitcode


def command_line(arguments, output):
    """What `python -m tetherlm` does, with both streams in the file `output`."""
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv = ["tetherlm", *map(str, arguments)]
    runpy.run_module("tetherlm", run_name="__main__")


def wait_for(condition, alive):
    deadline = time.monotonic() + 120
    while not condition():
        assert alive() and time.monotonic() < deadline
        time.sleep(0.02)


def _dying(share, *arguments, **options):
    """Counts the calls of its third step, save included, and dies after `share` of that many more."""
    logging.getLogger("tetherlm").setLevel(logging.ERROR)
    calls, steps, fatal_call = itertools.count(), itertools.count(1), math.inf

    def watch(*_):
        if next(calls) >= fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)

    def after_step(_):
        nonlocal fatal_call
        match next(steps):
            case 2:  # The first save also writes the report, so it is no measure of the others.
                sys.setprofile(watch)
            case 3:
                fatal_call = next(calls) * (1 + share)
            case 4:
                fatal_call = 0

    train(*arguments, callback=after_step, **options)


def kill_at_random(chance, *arguments, seconds=120, **options):
    """Trains, and sends SIGKILL at a random call in its fourth step. False if the run finished first."""
    status = status_of(start(_dying, chance.random(), *arguments, **options), seconds)
    assert status in (0, -signal.SIGKILL)
    return status != 0
