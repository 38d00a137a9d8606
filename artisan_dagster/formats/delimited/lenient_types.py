"""The typing policy of `read_table`: it accepts numbers in the formats that people write."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "null", "NULL"}
_BOOLEANS = {"true": True, "false": False}
_NON_FINITE = r"|[-+]?(?i:nan|inf|infinity)"
# A leading zero indicates an identifier, and so do more digits than fit in 64 bits.
_UNGROUPED = r"0|[1-9]\d{0,17}"
_EXPONENT = r"(?:[eE][-+]?\d{1,3})?"
_POINT_NUMBER = re.compile(
    rf"[-+]?(?:(?:{_UNGROUPED}|[1-9]\d{{0,2}}(?:[, ]\d{{3}}){{1,5}})(?:\.\d*)?|\.\d+)"
    rf"{_EXPONENT}{_NON_FINITE}"
)
_COMMA_NUMBER = re.compile(
    rf"[-+]?(?:{_UNGROUPED}|[1-9]\d{{0,2}}(?:[. ]\d{{3}}){{1,5}})(?:,\d+)?{_EXPONENT}{_NON_FINITE}"
)
_NUMBER_FORMATS = {
    ".": (_POINT_NUMBER, str.maketrans("", "", ", ")),
    ",": (_COMMA_NUMBER, str.maketrans(",", ".", ". ")),
}
"""By decimal separator: the pattern of a number, and its translation to Python's syntax."""
_INTEGER = re.compile(r"[-+]?\d+")
_PHONE_NUMBER = re.compile(r"\+\d{7,}")


def _normalize_number(cell: str) -> str:
    """Replace typographic digits, spaces and minus signs with their ASCII forms."""
    if cell.isascii() or any(char.isdigit() and not char.isdecimal() for char in cell):
        return cell
    return unicodedata.normalize("NFKC", cell).replace("\u2212", "-")


def _parse_numbers(cells: Sequence[str], separator: str) -> list[Any] | None:
    """Parse a column with the decimal `separator`, or return None if a cell is not a number."""
    pattern, to_python = _NUMBER_FORMATS[separator]
    texts: list[str | None] = []
    for cell in map(_normalize_number, cells):
        if cell not in _MISSING and (not pattern.fullmatch(cell) or _PHONE_NUMBER.fullmatch(cell)):
            return None
        texts.append(None if cell in _MISSING else cell.translate(to_python))
    number_type = int if all(text is None or _INTEGER.fullmatch(text) for text in texts) else float
    return [text and number_type(text) for text in texts]


def infer_column_types(
    header: Sequence[str], rows: Sequence[tuple[int, list[str]]], *, decimal_comma: bool
) -> tuple[dict[str, list[Any]], list[tuple[int, str]]]:
    """Return the typed columns, and a line and a reason for each mostly numeric text column.

    `1,234` is ambiguous, so the file's other numbers determine the decimal separator.
    """
    texts = {name: [cells[index] for _, cells in rows] for index, name in enumerate(header)}
    separators = ".," if decimal_comma else "."
    parses_by_column = {
        name: {s: numbers for s in separators if (numbers := _parse_numbers(cells, s)) is not None}
        for name, cells in texts.items()
    }
    confirmed = {s for parses in parses_by_column.values() if len(parses) == 1 for s in parses}
    columns: dict[str, list[Any]] = {}
    ambiguities = []
    for name, cells in texts.items():
        parses, column = parses_by_column[name], None
        if len(parses) == 2 and confirmed == {","}:
            column = parses[","]
        elif len(parses) == 2 and confirmed != {"."} and any("," in cell for cell in cells):
            line, cell = next((r[0], c) for r, c in zip(rows, cells, strict=True) if "," in c)
            problem = f"the comma in {cell!r} could mark decimals or thousands"
            ambiguities.append((line, f"{problem}, so the column {name!r} is left as text"))
        elif parses and any(cell not in _MISSING for cell in cells):
            column = next(iter(parses.values()))
        elif all(not cell or cell.lower() in _BOOLEANS for cell in cells):
            column = [_BOOLEANS.get(cell.lower()) for cell in cells]
        elif (index := _find_non_number(cells, separators)) is not None:
            problem = f"{cells[index]!r} is not a number, so the column {name!r} is left as text"
            ambiguities.append((rows[index][0], problem))
        columns[name] = [cell or None for cell in cells] if column is None else column
    return columns, ambiguities


def _find_non_number(cells: Sequence[str], separators: str) -> int | None:
    """Return the index of the first cell that is not a number, if most cells are numbers."""
    present = [(i, _normalize_number(cell)) for i, cell in enumerate(cells) if cell not in _MISSING]
    if any(cell.isdecimal() and not _POINT_NUMBER.fullmatch(cell) for _, cell in present):
        return None  # A column of identifiers.
    non_numbers: list[int] = []
    for index, cell in present:
        if not any(_NUMBER_FORMATS[separator][0].fullmatch(cell) for separator in separators):
            non_numbers.append(index)
            if 2 * len(non_numbers) > len(present):
                return None
    return non_numbers[0] if non_numbers else None
