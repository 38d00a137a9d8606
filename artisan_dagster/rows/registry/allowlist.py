"""The plugin allowlist: an append-only JSONL file, which workers can read without Delta."""

import getpass
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.storage.locks import FileLock

Action = Literal["allow", "revoke"]


class Subject(NamedTuple):
    """The subject of a decision: one entry point of one version of a distribution."""

    distribution: str
    distribution_version: str
    entry_point: str

    def __str__(self) -> str:
        return (
            f"entry point {self.entry_point!r} of {self.distribution} {self.distribution_version}"
        )


class Decision(msgspec.Struct, frozen=True):
    distribution: str
    distribution_version: str
    entry_point: str
    action: Action
    reason: str
    changed_by: str
    created_at: datetime

    @property
    def subject(self) -> Subject:
        return Subject(self.distribution, self.distribution_version, self.entry_point)


def get_operators_directory(delta_root: str | os.PathLike[str]) -> Path:
    """Return the store's directory for the allowlist and the server's files."""
    return Path(delta_root).expanduser().resolve() / "operators"


class Allowlist:
    """A store's decisions. Every query rereads the log, and the newest decision wins."""

    def __init__(self, delta_root: str | os.PathLike[str]) -> None:
        self.path = get_operators_directory(delta_root) / "allowlist.jsonl"

    def read_history(self) -> list[Decision]:
        """Return the decisions, oldest first. A corrupt log raises, as it may hide a revoke."""
        try:
            # A line without a newline is still being written, or its writer died before returning.
            *lines, _ = self.path.read_bytes().split(b"\n")
            return [msgspec.json.decode(line, type=Decision) for line in lines if line.strip()]
        except FileNotFoundError:
            return []
        except (OSError, ValueError) as error:
            message = f"Cannot read {self.path}: {error}. No plugin runs until it is repaired."
            raise OperatorError("allowlist_unreadable", message) from error

    def get_allowed_subjects(self) -> set[Subject]:
        newest = {decision.subject: decision.action for decision in self.read_history()}
        return {subject for subject, action in newest.items() if action == "allow"}

    def record_decision(self, subject: Subject, action: Action, reason: str) -> Decision:
        """Append a decision, attributed to the user of this process."""
        if not reason.strip():
            raise OperatorError("reason_required", f"A reason is required to {action} {subject}.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path) as log, open(log.descriptor, "ab", closefd=False) as file:
            decision = Decision(
                *subject, action, reason.strip(), get_user_name(), datetime.now(UTC)
            )
            file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            file.write(msgspec.json.encode(decision) + b"\n")
            file.flush()
            os.fsync(file)
        return decision


def get_user_name() -> str:
    """Return the user name that is recorded in `Decision.changed_by`."""
    try:
        return getpass.getuser()
    except KeyError, OSError:  # A container may run under a uid that has no user name.
        return f"uid {os.getuid()}"
