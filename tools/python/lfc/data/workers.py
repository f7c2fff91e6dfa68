"""Spreads batches of work over all cores, and gives the results back in order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

BATCH_CHARACTERS = 1 << 17
BATCH_ITEMS = 1024
BATCHES_PER_WORKER = 3  # in flight, which bounds the memory

_work: Callable[[Any], Any]


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def batched(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_ITEMS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(item: Any) -> Any:
    return _work(item)


def map_in_order(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Workers are forked, so they share the tokenizer and `work` need not be pickled."""
    items = iter(items)
    first = list(islice(items, core_count()))
    if len(first) <= 1:
        yield from map(work, chain(first, items))
        return
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(len(first), context, _start_worker, (work,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(_run, item))
            if len(pending) >= BATCHES_PER_WORKER * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        pool.shutdown()
    except BrokenProcessPool as error:
        raise OSError("a process that was tokenizing died, perhaps for want of memory") from error
    finally:
        # Once a worker is killed, the pool's threads may wait for ever on its pipes.
        pool.shutdown(wait=False, cancel_futures=True)
