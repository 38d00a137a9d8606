"""Runs external tools. No argument ever passes through a shell."""

import codecs
import json
import os
import selectors
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from artisan_dagster.core.errors import ExternalToolError, InputError
from artisan_dagster.core.parent_death_signal import signal_on_close
from artisan_dagster.core.redaction import (
    SECRET_TYPES,
    redact_arguments,
    redact_text,
    register_secrets,
    reveal_secret,
)
from artisan_dagster.operations.environments import EnvironmentSpec

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0
_IDLE_FLUSH_SECONDS = 0.5
_MAX_QUOTED_CHARACTERS = 1000
_MAX_BUFFERED_CHARACTERS = 1 << 20


def format_args(params: Mapping[str, Any]) -> list[str]:
    """Convert `params` to `--key value` arguments.

    True is a bare flag, False and None are omitted, and lists and dicts become JSON.

    Example:
        format_args({"cpu": 2, "fast": True, "seed": None})  # ["--cpu", "2", "--fast"]
    """
    register_secrets(params, per_unit=True)
    arguments = []
    for key, value in params.items():
        if value is None or value is False:
            continue
        arguments.append(f"--{key}")
        if isinstance(value, Mapping | list | tuple):
            arguments.append(json.dumps(value, default=_encode_json_value))
        elif value is not True:
            arguments.append(str(reveal_secret(value)))
    return arguments


def _encode_json_value(value: Any) -> Any:
    return reveal_secret(value) if isinstance(value, SECRET_TYPES) else os.fspath(value)


def run_command(
    environment: EnvironmentSpec,
    cmd: Sequence[Any],
    cwd: str | Path | None = None,
    timeout: float | None = None,
    stream_output: bool = False,
    log_path: str | Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run the argument list `cmd` in `environment`, and return its captured output.

    Standard error is copied to the unit's log. With `stream_output`, so is standard output, and
    with `log_path` both are appended to that file instead. Raises ExternalToolError if the command
    cannot start, fails, or exceeds `timeout` seconds. Its process group is always killed at the
    end. A `SecretStr` argument is passed by value. Secrets are masked in the log and in the error
    message, and not in the returned output.

    Example:
        done = run_command(self.environments.current(), ["wc", "-l", path], timeout=60)
        lines = int(done.stdout.split()[0])
    """
    if isinstance(cmd, str | bytes) or not cmd:
        raise InputError(f"run_command takes a list of arguments, not a shell string: got {cmd!r}.")
    arguments = [str(reveal_secret(argument)) for argument in cmd]
    register_secrets(list(cmd), arguments, environment.env, per_unit=True)
    command, start_time = environment.wrap_command(arguments, cwd), time.monotonic()
    with ExitStack() as stack:
        log = stack.enter_context(open(log_path, "a", encoding="utf-8")) if log_path else None
        try:
            process = stack.enter_context(
                _start_process_group(command, cwd, environment.prepare_env())
            )
        except OSError as error:
            message = f"Cannot start {shlex.join(redact_arguments(command))}: {error}."
            raise ExternalToolError(message, command, 127) from error
        # In a worker, standard output is already redirected to the unit's log.
        echo = stream_output and not (log and os.path.sameopenfile(log.fileno(), 1))
        sinks = ([log, echo and sys.stdout], [log, (echo or not log) and sys.stderr])
        stdout, stderr, timed_out = _communicate(process, sinks, timeout)
    code, runtime = process.returncode, time.monotonic() - start_time
    if not timed_out and code == 0:
        return subprocess.CompletedProcess(command, code, stdout, stderr)
    if timed_out:
        problem, code = f"timed out after {timeout:g} s", -1
    else:
        problem = f"exited with code {code}" if code > 0 else f"died: {signal.strsignal(-code)}"
    output = redact_text((stderr.strip() or stdout.strip())[-_MAX_BUFFERED_CHARACTERS:])
    quoted_command = shlex.join(redact_arguments(arguments))[:_MAX_QUOTED_CHARACTERS]
    message = f"{quoted_command} {problem}.\n{output[-_MAX_QUOTED_CHARACTERS:]}".strip()
    raise ExternalToolError(message, command, code, stdout, stderr, runtime)


@contextmanager
def _start_process_group(
    command: list[str], cwd: str | Path | None, variables: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `command` in a new process group, which the kernel kills if this process dies."""
    read_fd, write_fd = os.pipe()
    try:
        with subprocess.Popen(
            command,
            cwd=cwd,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            pass_fds=[read_fd],
        ) as process:
            try:
                signal_on_close(read_fd, process.pid, signal.SIGKILL)
                yield process
            finally:
                _signal_group(process, signal.SIGKILL)
    finally:
        os.close(read_fd)
        os.close(write_fd)


def _signal_group(process: subprocess.Popen[bytes], signal_number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal_number)


class _RedactingWriter:
    """Copies text to files in whole lines, so that no secret is split between two redactions."""

    def __init__(self, files: Sequence[Any]) -> None:
        self._files, self._buffer = list(filter(None, files)), ""

    def write(self, text: str) -> None:
        if self._files:
            self._buffer += text
            line_end = max(self._buffer.rfind("\n"), self._buffer.rfind("\r")) + 1
            self.flush(None if len(self._buffer) > _MAX_BUFFERED_CHARACTERS else line_end)

    def flush(self, length: int | None = None) -> None:
        if text := self._buffer[:length]:
            self._buffer, redacted = self._buffer[len(text) :], redact_text(text)
            for file in self._files:
                file.write(redacted)
                file.flush()


def _communicate(
    process: subprocess.Popen[bytes], sinks: Sequence[Sequence[Any]], timeout: float | None
) -> tuple[str, str, bool]:
    """Copy both pipes to `sinks` until `process` exits. Return `(stdout, stderr, timed_out)`."""
    deadline, timed_out = time.monotonic() + (float("inf") if timeout is None else timeout), False
    texts: tuple[list[str], list[str]] = ([], [])
    pipes: list[IO[bytes]] = [pipe for pipe in (process.stdout, process.stderr) if pipe]
    writers, last_read = list(map(_RedactingWriter, sinks)), time.monotonic()
    with selectors.DefaultSelector() as selector:
        for pipe, text, writer in zip(pipes, texts, writers, strict=True):
            decode = codecs.getincrementaldecoder("utf-8")("replace").decode
            selector.register(pipe, selectors.EVENT_READ, (decode, text, writer))
        while True:
            if has_exited := process.poll() is not None:
                _signal_group(process, signal.SIGKILL)  # A child may still hold the pipes.
            elif time.monotonic() > deadline:
                # A container client forwards SIGTERM, but cannot forward SIGKILL.
                _signal_group(process, signal.SIGKILL if timed_out else signal.SIGTERM)
                deadline, timed_out = time.monotonic() + _GRACE_SECONDS, True
            ready = []
            if selector.get_map():
                ready = selector.select(0 if has_exited else _POLL_SECONDS)
            else:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            for key, _ in ready:
                decode, text, writer = key.data
                if not (data := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                text.append(decode(data, not data))
                writer.write(text[-1])
                last_read = time.monotonic()
            # A stalled command's incomplete line must be in the log before its worker is killed.
            if not ready and (has_exited or time.monotonic() - last_read > _IDLE_FLUSH_SECONDS):
                for writer in writers:
                    writer.flush()
            if has_exited and not ready:
                return "".join(texts[0]), "".join(texts[1]), timed_out
