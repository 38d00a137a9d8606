"""The event that signals cancellation to a unit on a thread. A worker process is killed instead."""

import threading
from contextvars import ContextVar

cancel_event: ContextVar[threading.Event] = ContextVar("stop", default=threading.Event())  # noqa: B039
