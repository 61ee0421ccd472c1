"""Processes that compile side by side, and then take turns on the GPU.

A job is timed by the process that compiled it, so nothing is compiled twice, and a kernel that
faults takes only its own process down.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from tqdm import tqdm

Returned = TypeVar("Returned")
_MOST_WORKERS = 16
_GPU_BYTES_EACH = 4 << 30


class WorkerError(Exception):
    """A job raised an exception, or its process died."""


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def default_count(gpu_bytes: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    room = gpu_bytes // _GPU_BYTES_EACH if gpu_bytes else _MOST_WORKERS
    return max(1, min(cores or 1, room, _MOST_WORKERS))


def _serve(pipe: Connection, on_gpu: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    os.environ["OMP_NUM_THREADS"] = "1"
    tqdm.set_lock(threading.RLock())  # PyTorch's bars would leave a semaphore behind us
    if on_gpu:
        import torch

        torch.cuda.set_stream(torch.cuda.Stream())
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            job = pipe.recv()
            try:
                value = job()
                if on_gpu:
                    torch.cuda.synchronize()
                    gc.collect()
                    gc.freeze()  # or each collection would walk all that the compilers keep
                    torch.cuda.empty_cache()
            except Exception as error:
                # After a fault, every later call to the GPU fails too.
                pipe.send(WorkerError(first_line(error)))
                return
            pipe.send(value)


class _Worker:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._on_gpu))
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        self._process.kill()

    def join(self) -> None:
        self._process.join()
        self.pipe.close()

    def send(self, job: Callable[[], Any]) -> None:
        if self.pipe.closed:
            self._start()
        with contextlib.suppress(ConnectionError):  # `receive` reports a dead process
            self.pipe.send(job)

    def receive(self) -> Any:
        """What the job returned, or a `WorkerError`."""
        try:
            value = self.pipe.recv()
        except (EOFError, ConnectionError):
            value = WorkerError("the worker process died")
        if isinstance(value, WorkerError):
            self.stop()
            self.join()
        return value


class Workers(contextlib.AbstractContextManager["Workers"]):
    """Jobs are picklable callables without arguments."""

    def __init__(self, count: int, on_gpu: bool) -> None:
        self._workers = [_Worker(on_gpu) for _ in range(count)]
        self._owners: dict[Hashable, _Worker] = {}

    def __len__(self) -> int:
        return len(self._workers)

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.join()

    def together(
        self,
        families: Mapping[Any, Sequence[Callable[[], Returned]]],
        done: Callable[[Any, Returned | WorkerError], object],
    ) -> None:
        """Run each family's jobs in one process, and call `done(family, result)` for each job."""
        waiting = collections.deque((key, list(jobs)) for key, jobs in families.items() if jobs)
        idle = self._workers[::-1]
        busy: dict[Any, tuple[Hashable, list[Callable[[], Returned]]]] = {}
        while waiting or busy:
            while waiting and idle:
                family, jobs = waiting.popleft()
                worker = self._owners[family] = idle.pop()
                worker.send(jobs.pop(0))
                busy[worker.pipe] = family, jobs
            family, jobs = busy.pop(wait(list(busy))[0])
            done(family, self._owners[family].receive())
            idle.append(self._owners[family])
            if jobs:  # both are next in line, so the family stays with its worker
                waiting.appendleft((family, jobs))

    def alone(self, family: Hashable, job: Callable[[], Returned]) -> Returned | WorkerError:
        """Run a job in its family's process while the others rest."""
        worker = self._owners.get(family, self._workers[0])
        worker.send(job)
        value: Returned | WorkerError = worker.receive()
        return value
