"""Handlers for SIGINT and SIGTERM, which cancel the running steps and then end the script."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Terminated(SystemExit):
    """Raised in place of a signal's default action, with the exit status 128 + the signal number."""


class Cancellable(Protocol):
    def has_running_steps(self) -> bool: ...
    def cancel(self) -> None: ...


@dataclass
class _SignalHandler:
    """A process has one handler per signal, so all of its pipelines share one instance.

    A second signal, or one that arrives while no step runs, goes directly to the previous handler.
    """

    schedulers: set[Cancellable] = field(default_factory=set)
    previous_handlers: dict[int, Any] = field(default_factory=dict)
    is_deferring: bool = False
    pending_signal: int | None = None

    def register_scheduler(self, scheduler: Cancellable) -> None:
        self.schedulers.add(scheduler)
        for signal_number in _SIGNALS if _is_main_thread() else ():
            if signal.getsignal(signal_number) not in (None, signal.SIG_IGN, self._handle_signal):
                self.previous_handlers[signal_number] = signal.signal(
                    signal_number, self._handle_signal
                )

    def unregister_scheduler(self, scheduler: Cancellable) -> None:
        self.schedulers.discard(scheduler)
        if not self.schedulers and _is_main_thread():
            self._restore_handlers()

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Within this block, a signal cancels steps immediately but raises only when it ends."""
        if self.is_deferring or not _is_main_thread():
            yield
            return
        self.is_deferring = True
        try:
            yield
        finally:
            self.is_deferring = False
            signal_number, self.pending_signal = self.pending_signal, None
            if signal_number is not None:
                self._forward_signal(signal_number, None)

    def _restore_handlers(self) -> None:
        for signal_number, handler in self.previous_handlers.items():
            if signal.getsignal(signal_number) == self._handle_signal:
                signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._restore_handlers()
        running = [
            scheduler for scheduler in list(self.schedulers) if scheduler.has_running_steps()
        ]
        for scheduler in running:
            scheduler.cancel()
        if not running:
            os.kill(os.getpid(), signal_number)
        elif self.is_deferring:
            self.pending_signal = signal_number
        else:
            self._forward_signal(signal_number, frame)

    def _forward_signal(self, signal_number: int, frame: FrameType | None) -> None:
        handler: Callable[[int, FrameType | None], Any] | int = self.previous_handlers[
            signal_number
        ]
        if not callable(handler):  # The default action would leave the run's end unrecorded.
            raise Terminated(128 + signal_number)
        handler(signal_number, frame)


signal_handler = _SignalHandler()


@contextmanager
def cancel_on_signal(cancel: Callable[[], None]) -> Iterator[None]:
    """Call `cancel` on a signal and suppress its exception, so a command can still report its run."""
    try:
        yield
    except KeyboardInterrupt, Terminated:
        cancel()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
