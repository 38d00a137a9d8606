"""Output formatting that the commands share."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python


def print_json(value: Any) -> None:
    print(json.dumps(to_jsonable_python(value, inf_nan_mode="null"), indent=2))


def escape_unprintable(text: str) -> str:
    """Escape non-printable characters, so that a name cannot inject terminal control sequences."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def format_item_label(name: str, source: str) -> str:
    return f"{name} ({source})" if source else name


def get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print aligned columns. Numbers are right-aligned, and None is printed as a dash."""
    rows = list(rows)
    numeric = [
        any(type(row[index]) in (int, float) for row in rows) for index in range(len(header))
    ]
    lines = [header, *([_format_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, numeric, strict=True)
        print(
            "  ".join(
                cell.rjust(width) if align_right else cell.ljust(width)
                for cell, width, align_right in cells
            ).rstrip()
        )


def _format_cell(value: Any) -> str:
    return (
        "-"
        if value is None
        else f"{value:,}"
        if type(value) is int
        else escape_unprintable(str(value))
    )


def format_size(byte_count: int) -> str:
    """Format a byte count with a human-readable unit."""
    from pydantic import ByteSize

    return ByteSize(byte_count).human_readable(separator=" ")
