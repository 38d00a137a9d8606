"""The errors and warnings of the file readers."""

from typing import Any, NamedTuple

from artisan_dagster.core.errors import InputError

_MAX_EXCERPT_LENGTH = 2000


class TableWarning(UserWarning):
    """A table was read, but part of it is ambiguous and may have been misinterpreted."""


class FormatError(InputError):
    """A file cannot be parsed. `code` is stable, and `details` is JSON-serializable."""

    def __init__(self, code: str, message: str, details: dict[str, Any]) -> None:
        super().__init__(message)
        self.code, self.details = code, details

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, str(self), self.details)


def build_file_error(name: str, problem: str) -> FormatError:
    """Return the `unreadable_file` error, for a problem that is not limited to one line."""
    return FormatError("unreadable_file", f"{name} {problem}", {"file": name})


class MalformedLine(NamedTuple):
    """A line that is not a valid row: its number, the reason, and an excerpt of its text.

    `empty` marks a row of empty cells, as spreadsheets export. Such a row never raises.
    """

    line: int
    error: str
    text: str
    empty: bool = False

    @classmethod
    def from_bytes(cls, line: int, error: str, raw: bytes) -> MalformedLine:
        text = raw[: 4 * _MAX_EXCERPT_LENGTH].decode(errors="backslashreplace")
        return cls(int(line), error, text[:_MAX_EXCERPT_LENGTH].rstrip("\r\n"))

    def to_error(self, name: str, hint: str = "") -> FormatError:
        """Return the `malformed_line` error for the file `name`. `hint` ends the message."""
        excerpt = f" It starts {self.text[:80]!r}." if self.text else ""
        message = f"{name}, line {self.line}: {self.error}.{excerpt} {hint}".rstrip()
        return FormatError("malformed_line", message, {"file": name, "line": self.line})


def raise_on_malformed(malformed: list[MalformedLine], name: str, hint: str) -> None:
    """Raise `malformed_line` for the first of `malformed` that is not merely an empty row."""
    for line in malformed:
        if not line.empty:
            raise line.to_error(name, hint)
