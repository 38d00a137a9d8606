"""Runs units on threads of this process, for built-in operations whose work releases the GIL.

A worker takes about half a second of CPU to import Arrow and Polars, which is more than most row
steps take in total. So the local backend runs such steps on threads, unless they are large enough
for GIL contention to cost more.
"""

import os
import queue
import threading
from collections.abc import Generator

from artisan_dagster.backends.in_process import InProcessRunner
from artisan_dagster.backends.job import Job, ResultBatch
from artisan_dagster.core import cancellation
from artisan_dagster.operations.table_operation import get_scheduling

_MAX_THREADS = 4
_MAX_UNITS = 100
_POLL_SECONDS = 0.05


def _get_requested_workers(job: Job) -> int:
    return job.execution.max_workers or os.cpu_count() or 1


def should_use_threads(job: Job) -> bool:
    """Return whether `job` is thread-safe, has no timeout, and would not be faster in workers."""
    is_small = job.queue.pending_count <= _MAX_UNITS or _get_requested_workers(job) <= _MAX_THREADS
    is_thread_safe = all(get_scheduling(operation).thread_safe for operation in job.operations)
    return is_thread_safe and is_small and not job.execution.timeout_seconds


def run(job: Job) -> Generator[ResultBatch]:
    """Run `job`. Threads cannot be killed, so closing the generator requests cancellation."""
    messages: queue.SimpleQueue[ResultBatch | BaseException | None] = queue.SimpleQueue()
    stop = threading.Event()

    def run_chunks(runner: InProcessRunner) -> None:
        cancellation.cancel_event.set(stop)
        try:
            while chunk := job.queue.take_chunk(1):
                results, result_log = runner.collect_results(chunk, _POLL_SECONDS)
                if not (stop.is_set() and any(result.failures for result in results)):
                    messages.put((job.queue.complete_chunk(chunk, results), result_log))
        except BaseException as error:
            messages.put(error)
        messages.put(None)

    thread_count = min(_get_requested_workers(job), _MAX_THREADS, job.queue.pending_count)
    runners = InProcessRunner.create_runners(job, job.build_task(None), thread_count)
    threads = [threading.Thread(target=run_chunks, args=(runner,)) for runner in runners]
    try:
        for thread in threads:
            thread.start()
        while thread_count:
            try:
                message = messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                message = ([], None)
            if isinstance(message, BaseException):
                raise message
            failed = message and job.fail_fast and any(result.failures for result in message[0])
            if failed or job.cancelled.is_set():
                stop.set()
                job.queue.close()
            if message is None:
                thread_count -= 1
            else:
                yield message
    finally:
        stop.set()
        job.queue.close()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
