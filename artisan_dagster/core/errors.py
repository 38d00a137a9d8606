"""The package's exceptions, and formatters for the lists of names in their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class ArtisanError(Exception):
    """The base class of this package's exceptions. Secrets in its message are masked."""

    def __str__(self) -> str:
        from artisan_dagster.core.redaction import redact_text  # `artisan --help` avoids pydantic.

        return redact_text(super().__str__())


class DefinitionError(ArtisanError, TypeError):
    """An operation or composite class has an invalid declaration."""


class InputError(ArtisanError, ValueError):
    """Invalid wiring, params or input. It is raised at the call, and no step is recorded."""


class MissingFileError(InputError, FileNotFoundError):
    """A path does not exist, or a directory or glob matches no file."""


class UnstorableValueError(InputError):
    """A metric, a config or metadata cannot be stored. It fails only the item that produced it."""


class StepError(ArtisanError):
    """A step or unit cannot continue. It is reported in the result, not raised to the caller."""


class ExternalToolError(ArtisanError):
    """A command failed. `return_code` is -1 after a timeout, and 127 if it could not start."""

    def __init__(
        self,
        message: str,
        command: Sequence[str] = (),
        return_code: int = 1,
        stdout: str = "",
        stderr: str = "",
        runtime: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.message, self.command, self.return_code = message, list(command), return_code
        self.stdout, self.stderr, self.runtime = stdout, stderr, runtime


class StoreError(ArtisanError):
    """The store cannot be read or written."""


def format_choices(requested: object, valid: Iterable[object], *, limit: int = 20) -> str:
    """Format the end of an error message: the closest matches in `valid`, then all of `valid`."""
    names = list(dict.fromkeys(str(name) for name in valid))
    if not names:
        return "There are none to choose from."
    folded = {name.casefold(): name for name in names}
    close_matches = [folded[name] for name in get_close_matches(str(requested).casefold(), folded)]
    close_matches += [
        name for name in names if name.endswith(f".{requested}") and name not in close_matches
    ][:3]
    hint = f"Did you mean {' or '.join(map(repr, close_matches))}? " if close_matches else ""
    return f"{hint}Valid choices: {format_names(names, limit=limit)}."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Iterable[object], *, limit: int = 5) -> str:
    """Quote the first `limit` names and count the rest."""
    quoted = [repr(str(name)) for name in names]
    suffix = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + suffix
