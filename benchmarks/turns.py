"""Runs trainers in processes of their own, which take turns a step at a time.

A shared machine's speed drifts over minutes. Taking turns gives every trainer the same share of that drift.
"""

import subprocess
import sys
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path

import torch

_parent = None


def end_turn():
    """A trainer calls this between its steps."""
    if _parent:
        _parent.send(None)
        _parent.recv()


def in_turns(calls, together=True, pythons=None):
    """Each call's name, start time and result, or None for a result if it ran out of GPU memory.

    Without `together`, as on a GPU that could not hold them all, each ends before the next begins.
    `pythons` names the interpreter of each call that needs an environment of its own.
    """
    waiting, running = list(calls), {}
    while waiting:
        name = waiting.pop(0)
        if name in running:
            running[name][0].send(None)
        else:
            running[name] = *_start(calls[name], (pythons or {}).get(name)), time.time()
        connection, wait, started = running[name]
        if (outcome := connection.recv()) is None:
            waiting.insert(len(waiting) if together else 0, name)
        else:
            wait()
            yield name, started, outcome[0]


def _start(call, python):
    """The connection to a new process that makes the call, and a function that waits for its end."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        if python is None:
            process = context.Process(target=_serve, args=(theirs, *call), daemon=True)
            process.start()
            return ours, process.join
        # multiprocessing would give the other interpreter this one's packages.
        program = f"from benchmarks.turns import _serve_call; _serve_call({theirs.fileno()})"
        process = subprocess.Popen(
            [python, "-c", program],
            pass_fds=[theirs.fileno()],
            cwd=Path(__file__).parents[1],
            stdout=sys.stderr,
        )
        ours.send(call)
        return ours, process.wait


def _serve_call(descriptor):
    parent = Connection(descriptor)
    _serve(parent, *parent.recv())


def _serve(parent, function, *arguments):
    global _parent
    _parent = parent
    try:
        result = function(*arguments)
    except torch.OutOfMemoryError:
        result = None
    parent.send([result])
