"""The private or undocumented behaviour of loky and multiprocessing that the backends rely on."""

import os
import signal

import pytest
from loky import BrokenProcessPool, ProcessPoolExecutor
from polling import wait_until

from artisan_dagster.backends.loky_internals import has_exited_process, parse_exit_status


@pytest.fixture
def executor():
    executor = ProcessPoolExecutor(1)
    yield executor
    executor.shutdown(kill_workers=True)


def test_an_exited_worker_is_detected_while_its_fork_hides_that_from_loky(executor):
    def fork_child():
        if (child_pid := os.fork()) == 0:
            signal.pause()
        return os.getpid(), child_pid

    worker_pid, child_pid = executor.submit(fork_child).result()
    try:
        assert not has_exited_process(executor)
        os.kill(worker_pid, signal.SIGKILL)
        assert wait_until(lambda: has_exited_process(executor), timeout=10)
    finally:
        os.kill(child_pid, signal.SIGKILL)


def test_the_exit_status_is_parsed_from_the_error(executor):
    with pytest.raises(BrokenProcessPool) as raised:
        executor.submit(os._exit, 3).result()

    assert parse_exit_status(raised.value) == "EXIT(3)"


def test_an_exit_handler_runs_before_multiprocessing_joins_the_children(run_python):
    script = """
import multiprocessing
from artisan_dagster.backends.multiprocessing_internals import register_exit_handler

context = multiprocessing.get_context("fork")

def start_child():
    event = context.Event()
    context.Process(target=lambda: print(event.wait(10))).start()
    register_exit_handler(event.set)

context.Process(target=start_child).start()
"""
    assert run_python("-c", script) == "True"
