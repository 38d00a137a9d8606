"""Measures the time and memory of a process tree, and formats result tables."""

import compileall
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

ROOT = Path(__file__).resolve().parent.parent
OWN_PACKAGE = "artisan_dagster"


class Meter:
    """Measures a `with` block over this process's descendants, and itself if `include_self`.

    `peak_rss_bytes` is their maximum total RSS in bytes, sampled five times a second. `cpu_seconds` is the
    larger of the sampled CPU time and the CPU time of the children that have exited.
    """

    seconds = cpu_seconds = 0.0
    peak_rss_bytes = 0

    def __init__(self, include_self: bool = False) -> None:
        self._include_self, self._stopped = include_self, threading.Event()
        self._cpu_seconds_by_pid: dict[int, float] = {}
        self._sampler = threading.Thread(target=self._sample_until_stopped, daemon=True)

    def __enter__(self) -> Self:
        self._take_sample()
        self._initial_cpu_seconds = self._read_cpu_seconds()
        self._sampler.start()
        self._start_time = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._start_time
        self._stopped.set()
        self._sampler.join()
        self._take_sample()
        self.cpu_seconds = max(
            a - b for a, b in zip(self._read_cpu_seconds(), self._initial_cpu_seconds, strict=True)
        )

    def _read_cpu_seconds(self) -> tuple[float, float]:
        return sum(self._cpu_seconds_by_pid.values()), sum(
            os.times()[0 if self._include_self else 2 : 4]
        )

    def _sample_until_stopped(self) -> None:
        while not self._stopped.wait(0.2):
            self._take_sample()

    def _take_sample(self) -> None:
        current, total = psutil.Process(), 0
        for process in [current] * self._include_self + current.children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_info().rss
                self._cpu_seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])
        self.peak_rss_bytes = max(self.peak_rss_bytes, total)


def time_command(command: Sequence[str | Path], **options: Any) -> tuple[Meter, str]:
    """Run `command` and return its measurements and stdout. Exit if it fails."""
    with Meter() as meter:
        process = subprocess.run(command, capture_output=True, text=True, **{"cwd": ROOT} | options)
    if process.returncode:
        output_tail = process.stdout[-2000:] + process.stderr[-4000:]
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output_tail}")
    return meter, process.stdout


def cache_bytecode() -> None:
    """Compile the package to bytecode, as pip does on installation."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(ROOT / OWN_PACKAGE, quiet=1)


def format_markdown_table(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )
