"""Runs a function on several ranks, each a real process."""

import atexit
import faulthandler
import gc
import multiprocessing
import os
import socket
import sys
import traceback
from multiprocessing.connection import wait

import torch


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Ranks:
    """Processes that call one function after another. They fork from a server that has done the
    slow imports once."""

    def __init__(self, count=2):
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
        context, port = multiprocessing.get_context("forkserver"), free_port()
        context.set_forkserver_preload(["tests.preload"])
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(count)), strict=True)
        self.processes = [
            context.Process(target=_serve, args=(rank, count, port, theirs[rank]))
            for rank in range(count)
        ]
        for process, pipe in zip(self.processes, theirs, strict=True):
            process.start()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, function, *arguments):
        for pipe in self.pipes:
            pipe.send((function, arguments))

    def call(self, function, *arguments):
        """What each rank returned. It fails as soon as one does."""
        self.start(function, *arguments)
        returned = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in returned]:
            for pipe in wait(waiting):
                failure, returned[pipe] = pipe.recv()  # EOFError if the rank hung or died
                assert failure is None, f"rank {self.pipes.index(pipe)} failed:\n{failure}"
        return [returned[pipe] for pipe in self.pipes]

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


_shared = []


def on_ranks(function, *arguments):
    """On two ranks that tests share, since new ones take seconds to warm up.

    So the function must undo what it patches. After a failure they are replaced.
    """
    if not _shared:
        _shared.append(Ranks())
        atexit.register(_shared[0].kill)
    try:
        return _shared[0].call(function, *arguments)
    except BaseException:
        _shared.pop().kill()
        raise


def on_new_ranks(function, *arguments, ranks=2):
    """For a function that needs, or leaves, a process unlike the others."""
    with Ranks(ranks) as processes:
        return processes.call(function, *arguments)


def _serve(rank, count, port, pipe):
    os.environ.update(RANK=f"{rank}", LOCAL_RANK=f"{rank}", WORLD_SIZE=f"{count}")
    os.environ.update(MASTER_PORT=f"{port}")
    torch.set_num_threads(1)
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        timeout = int(os.environ.get("RANK_TIMEOUT", 900))
        faulthandler.dump_traceback_later(timeout, exit=True, file=2)
        try:
            result = (None, function(*arguments))
        except BaseException:
            result = (traceback.format_exc()[-3000:], None)
        faulthandler.cancel_dump_traceback_later()
        sys.stderr.flush()
        pipe.send(result)
        gc.collect()
        gc.freeze()  # DeepSpeed collects often, and would scan all that earlier runs have left
