"""The response cache: an append-only log of every model request, including its reply.

Each model proxy appends JSON lines to a separate file, so workers on any number of nodes need no
lock. A line truncated by a crash is ignored.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

DIRECTORY_NAME = "model_requests"

NO_REPLY = msgspec.Raw(b"null")


class RequestRecord(msgspec.Struct, kw_only=True, gc=False):
    """One line of the log. `request` is the digest by which its reply is looked up."""

    time: datetime = msgspec.field(default_factory=lambda: datetime.now(UTC))
    step_id: str | None
    step_name: str | None
    operator: str
    row_key: str | None
    occurrence: int | None
    outcome: Literal["answered", "reused", "refused", "failed"]
    reason_code: str | None = None
    reason: str | None = None
    model: str
    path: str
    status: int | None = None
    attempts: int = 0
    latency_seconds: float | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    request: str
    reply: msgspec.Raw = NO_REPLY


_decode_record = msgspec.json.Decoder(RequestRecord).decode


def read_records(path: Path) -> Iterator[tuple[int, RequestRecord]]:
    """Yield each complete record in `path` with its byte offset."""
    with path.open("rb") as file:
        offset = 0
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield offset, _decode_record(line)
            offset += len(line)


class ResponseCache:
    """The cached requests of one operator, with one set of params, to one model.

    If `row_keys` is not None, replies for other rows are ignored. If `step_id` is not None, only
    replies that this step received from the server are used.
    """

    def __init__(
        self, directory: Path, row_keys: Collection[str] | None, step_id: str | None
    ) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None
        self._reply_locations: dict[str, tuple[datetime, Path, int]] = {}
        directory.mkdir(parents=True, exist_ok=True)
        for path in directory.glob("*.jsonl"):
            for offset, record in read_records(path):
                is_requested = (
                    row_keys is None or record.row_key is None or record.row_key in row_keys
                )
                if is_requested and record.reply != NO_REPLY and step_id in (None, record.step_id):
                    location = (record.time, path, offset)
                    self._reply_locations[record.request] = max(
                        location, self._reply_locations.get(record.request, location)
                    )

    def get_reply(self, request: str) -> Mapping[str, Any] | None:
        """Return the newest cached reply for the digest `request`."""
        if request not in self._reply_locations:
            return None
        _, path, offset = self._reply_locations[request]
        with path.open("rb") as file:
            file.seek(offset)
            return dict(msgspec.json.decode(_decode_record(file.readline()).reply))

    def append(self, record: RequestRecord) -> None:
        """Write and flush `record`, so that it survives a crash of this process."""
        if self._file is None:
            name = f"{record.time:%Y%m%d_%H%M%S}_{os.urandom(8).hex()}.jsonl"
            self._file = (self._directory / name).open("xb")
        self._file.write(msgspec.json.encode(record) + b"\n")
        self._file.flush()

    def sync(self) -> None:
        """Call fsync, so that the appended records survive a crash of the machine."""
        if self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
