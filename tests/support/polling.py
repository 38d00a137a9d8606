"""The one way that tests wait for another thread or process."""

import time


def wait_until(condition, timeout=60, interval=0.02):
    """Call `condition` until it returns a truthy value, and return that. Fail after `timeout` s."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition.__qualname__} is false after {timeout} s."
        time.sleep(interval)
    return value
