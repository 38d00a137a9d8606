"""Rebuilds, in a worker, the objects that cannot be pickled with code that is sent by value."""

import functools
import threading
from collections.abc import Mapping
from typing import Any


def create_cache(function: Any, parameters: Mapping[str, Any]) -> Any:
    """Rebuild an `lru_cache` that was pickled by value, with an empty cache."""
    return functools.lru_cache(**parameters)(function)


def create_lock(reentrant: bool) -> Any:
    """Create the replacement for a lock in code that was pickled by value."""
    return threading.RLock() if reentrant else threading.Lock()
