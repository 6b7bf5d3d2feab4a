"""Runs trainers in processes of their own, which take turns a step at a time.

A shared machine's speed drifts over minutes. Taking turns gives every trainer the same share of that drift.
"""

import time
from multiprocessing import get_context

import torch

_parent = None


def end_turn():
    """A trainer calls this between its steps."""
    if _parent:
        _parent.send(None)
        _parent.recv()


def in_turns(calls, together=True):
    """Each call's name, start time and result, or None for a result if it ran out of GPU memory.

    Without `together`, as on a GPU that could not hold them all, each ends before the next begins.
    """
    context, waiting, running = get_context("spawn"), list(calls), {}
    while waiting:
        name = waiting.pop(0)
        if name in running:
            running[name][0].send(None)
        else:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, *calls[name]), daemon=True)
            running[name] = ours, process, time.time()
            process.start()
            theirs.close()
        connection, process, started = running[name]
        if (outcome := connection.recv()) is None:
            waiting.insert(len(waiting) if together else 0, name)
        else:
            process.join()
            yield name, started, outcome[0]


def _serve(parent, function, *arguments):
    global _parent
    _parent = parent
    try:
        result = function(*arguments)
    except torch.OutOfMemoryError:
        result = None
    parent.send([result])
