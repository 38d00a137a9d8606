"""Logging configuration, per-step log lines, and the progress bar for long steps."""

import logging
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from artisan_dagster.core.redaction import redact_text
from artisan_dagster.execution.run import Progress
from artisan_dagster.execution.step_result import StepResult

logger = logging.getLogger("artisan_dagster")

_BAR_DELAY_SECONDS = 2.0
_LOG_INTERVAL_SECONDS = 30.0
_VERBOSE_LOGGERS = ("loky", "asyncio", "urllib3", "alembic")


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact_text(super().format(record))


def configure_logging(
    level: str | int = "INFO",
    suppress_noise: bool = True,
    loggers: Iterable[str] = ("artisan_dagster",),
    logs_root: str | Path | None = None,
) -> None:
    """Log a line for each step to standard error, and to `logs_root/pipeline.log` if it is set.

    Without this call, only failures and warnings are logged.
    """
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if logs_root:
        Path(logs_root).mkdir(parents=True, exist_ok=True)
        handlers.append(logging.FileHandler(Path(logs_root) / "pipeline.log", encoding="utf-8"))
    for handler in handlers:
        handler.name = logger.name
        handler.setFormatter(
            _RedactingFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
        )
    for target in map(logging.getLogger, loggers):
        target.handlers = [*(old for old in target.handlers if old.name != logger.name), *handlers]
        target.setLevel(level)
        target.propagate = False
    for name in _VERBOSE_LOGGERS if suppress_noise else ():
        logging.getLogger(name).setLevel(logging.WARNING)


def log_result(result: StepResult) -> None:
    step = f"Step {result.step_number} ({result.step_name})"
    line = f"{step} {result.summary()} in {result.duration_seconds:.2f} s"
    if result.success:
        logger.info("%s", line + "".join(f"; {reason}" for reason in result.reasons))
    else:
        error = result.metadata.get("error", "").partition("\n")[0]
        logger.warning("%s", f"{line}. First error: {error}" if error else line)


class ProgressBar:
    """Displays a step's progress after a delay. Without a terminal or notebook, it logs lines."""

    def __init__(self) -> None:
        self._start_time = self._last_log_time = time.monotonic()
        self._bar: Any = None
        self._name = ""

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        if now - self._start_time < _BAR_DELAY_SECONDS:
            return
        if not (sys.stderr.isatty() or "ipykernel" in sys.modules):
            if now - self._last_log_time > _LOG_INTERVAL_SECONDS:
                self._last_log_time = now
                logger.info(
                    "%s: %s of %s items",
                    progress.step_name,
                    f"{progress.done:,}",
                    f"{progress.total:,}",
                )
            return
        if progress.step_name != self._name:
            from tqdm import tqdm

            self.close()
            self._name = progress.step_name
            self._bar = tqdm(
                desc=self._name,
                total=progress.total,
                initial=progress.done,
                unit="item",
                leave=False,
            )
        if progress.failed:
            self._bar.set_postfix(failed=progress.failed, refresh=False)
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
