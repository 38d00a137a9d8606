"""Parallelizes work on tables. Arrow, Polars and delta-rs release the GIL, so threads suffice."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from artisan_dagster.core import cancellation
from artisan_dagster.core.errors import StepError

_THREAD_COUNT = min(os.cpu_count() or 1, 8)


def map_in_threads[A, B](function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Map `function` over `items` in order. The read-ahead is limited, which bounds memory."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        yield from pool.map(function, _iter_until_cancelled(items), buffersize=_THREAD_COUNT)


def _iter_until_cancelled[A](items: Iterable[A]) -> Iterator[A]:
    for item in items:
        if cancellation.cancel_event.get().is_set():
            raise StepError("The step was stopped.")
        yield item


def prefetch_items[A](items: Iterator[A]) -> Iterator[A]:
    """Compute the next item on a thread while the caller uses this one. No item may be None."""
    with ThreadPoolExecutor(1) as pool:
        next_item = pool.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = pool.submit(next, items, None)
            yield item
