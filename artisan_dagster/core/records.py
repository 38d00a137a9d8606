"""The records that are exchanged between workers, the step runner and the store."""

from datetime import datetime
from enum import IntEnum, StrEnum
from typing import Any

from msgspec import Struct

INLINE_LIMIT = 1 << 20
"""Content over this many bytes is stored in a content-addressed file, and is streamed."""

MEMORY_BUDGET = 32 << 20
"""The maximum bytes of content that one read, chunk or commit keeps in memory."""

CHUNK_BYTES = 4 << 20
"""A chunk ends once its inputs, or its results, have this much inline content."""


class Persistence(IntEnum):
    """Whether an output is stored. Only intermediates are held in staging, or discarded."""

    STORED = 0
    HELD = 1
    DISCARDED = 2


class Record(Struct, array_like=True, gc=False):
    """The serialized form of an artifact. Its bytes are in `content`, or in the file `path`."""

    artifact_id: str
    artifact_type: str
    name: str
    extension: str
    content_hash: str
    size_bytes: int
    metadata: str | None
    fields: bytes | None
    step_number: int | None
    content: bytes | None = None
    path: str | None = None
    parents: tuple[str, ...] = ()
    aggregate: bool = False
    """The parents are streams, not artifacts."""
    occurrence: int = 0
    staged: bool = False
    """The file at `path` is a staging file, so the store may move it instead of copying it."""
    fate: Persistence = Persistence.STORED


class Failure(Struct, frozen=True):
    """One unit's failure. `item` names its inputs, and `log` is the tail of its output."""

    item: str
    error: str
    traceback: str = ""
    log: str = ""
    artifact_ids: tuple[str, ...] = ()
    step_id: str = ""


class UnitResult(Struct, array_like=True, gc=False):
    """The outputs and failures of one unit. `ports[i]` is the output port of `records[i]`."""

    index: int
    key: str | None
    """None if the result must not be cached."""
    recipe: str
    step_id: str
    ports: list[str]
    records: list[Record]
    failures: list[Failure]
    finished_at: float = 0.0
    seconds: float = 0.0
    log: str = ""
    metadata: str | None = None


class Stream(Struct, frozen=True):
    """A handle on an ordered list of distinct artifact ids, and the step output it came from."""

    stream_id: str
    count: int
    artifact_type: str
    """`any` if the types are mixed."""
    step_id: str = ""
    step_key: str = ""
    step_name: str = ""
    step_number: int = -1
    role: str = ""
    made: bool = True
    """False if the step only passed the artifacts through."""
    fate: Persistence = Persistence.STORED


class Status(StrEnum):
    """The final status of a step."""

    SUCCEEDED = "succeeded"
    PARTIAL = "partial"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"


class StepRecord(Struct, kw_only=True):
    """One run of one step: a row of the `steps` table."""

    step_id: str
    run_id: str
    pipeline: str
    partition: str | None = None
    orchestrator: str = "script"
    parent_id: str | None = None
    """The collapsed composite that this step ran inside."""
    step_number: int
    step_name: str
    step_key: str
    operation: str
    code_version: str = ""
    recipe: str = ""
    cache_key: str | None = None
    """Set if a later step with this key may reuse all the outputs without running any unit."""
    skip_cache: bool = False
    status: Status = Status.SUCCEEDED
    total_count: int = 0
    executed_count: int = 0
    cached_count: int = 0
    failed_count: int = 0
    started_at: datetime
    finished_at: datetime
    params: dict[str, Any] = {}
    key_parts: dict[str, Any] = {}
    inputs: dict[str, list[Stream]] = {}
    implicit_inputs: list[Stream] = []
    outputs: dict[str, Stream] = {}
    metadata: dict[str, Any] = {}

    @property
    def success(self) -> bool:
        return self.status in (Status.SUCCEEDED, Status.SKIPPED)

    @property
    def wired(self) -> list[Stream]:
        """The explicit input streams, of all roles."""
        return [stream for streams in self.inputs.values() for stream in streams]
