"""The worker's only use of a private attribute of `os`."""

import os


def get_raw_environment() -> dict[bytes, bytes]:
    """Return the dict behind `os.environ`, which compares a hundred times faster than it does."""
    return os.environ._data  # type: ignore[attr-defined,no-any-return]
