"""These tests fail if CPython or the C library changes the exit hooks that the package relies on."""

import subprocess
import sys

from artisan_dagster.pipeline import cpython_internals


def run_script(source):
    """Run `source` in a new interpreter, with the module's functions but not the package."""
    imports = f"import runpy; globals().update(runpy.run_path({cpython_internals.__file__!r}))\n"
    command = [sys.executable, "-c", imports + source]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return process.returncode, process.stdout, process.stderr


def test_the_callback_runs_at_exit_while_a_thread_pool_accepts_work():
    source = """
call_before_thread_shutdown(lambda: print(pool.submit(str, "callback").result()))
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor()
print("script")
"""
    assert run_script(source) == (0, "script\ncallback\n", "")


def test_overriding_the_exit_status_keeps_atexit_callbacks_and_buffered_output():
    source = """
import atexit
atexit.register(print, "atexit")
call_before_thread_shutdown(lambda: override_exit_status(7))
"""
    assert run_script(source) == (7, "atexit\n", "")
