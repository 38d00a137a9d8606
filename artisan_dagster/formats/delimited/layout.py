"""Detects the delimiter and the header of a CSV file, for `read_table` and `read_rows` alike."""

import re
from collections import Counter
from collections.abc import Callable
from itertools import chain, count, islice
from typing import NamedTuple

from artisan_dagster.formats.delimited.tokenizer import tokenize_block
from artisan_dagster.formats.errors import MalformedLine
from artisan_dagster.formats.text_decoding import WRAPPER_LINE, TextFile

_DELIMITERS = ",\t;|"
NEEDS_QUOTES = rf'["\r\n{_DELIMITERS}]|^ | $|^$|^#|^```|^sep='
"""Matches text that must be quoted to be read back unchanged."""

_SAMPLE_BYTES = 256 << 10
_SAMPLE_ROWS = 60
_NUMBER = re.compile(r"[-+]?[\d.,]*\d\Z")


class CsvLayout(NamedTuple):
    """A file's dialect and column names.

    The header shows whether the writer quotes every cell (`quotes_all`) or puts a space after each
    delimiter (`padded`). `fenced` means that the table is inside a Markdown code fence.
    """

    delimiter: str
    names: list[str]
    header_line: int
    quotes_all: bool = False
    padded: bool = False
    fenced: bool = False


class _SampleRow(NamedTuple):
    """A non-blank record near the start of the file. `values` are its `cells`, stripped."""

    line: int
    cells: list[str]
    values: list[str]
    quoted: list[bool]
    malformed: MalformedLine | None


def detect_layout(
    file: TextFile,
    default_delimiter: str,
    parse_names: Callable[[list[str]], list[str]],
    delimiter: str | None = None,
) -> CsvLayout:
    """Detect the layout from the first rows of `file`, and emit a warning for each guess.

    `default_delimiter` is tried first, and `delimiter` overrides detection. `parse_names` applies
    the reader's rules for text cells to the header.
    """
    head = b"".join(islice(file.iter_blocks(), 2))
    end = head.find(b"\n", _SAMPLE_BYTES)
    if end > 0 and head.count(b"\n", 0, end) > 20 * _SAMPLE_ROWS:
        head = head[: end + 1]
    first_line = re.split(rb"[\r\n]", head[:200])[0].decode(errors="replace")
    wrapped = bool(WRAPPER_LINE.match(first_line))
    fenced = wrapped and first_line.startswith("`")
    if wrapped and not fenced:
        delimiter = delimiter or first_line[4]
    explicit, delimiter = bool(delimiter), delimiter or default_delimiter
    initial_rows = rows = _sample_rows(head, delimiter, wrapped)
    if not rows:
        return CsvLayout(delimiter, [], 0, fenced=fenced)
    initial_delimiter = delimiter
    if not (explicit or _is_regular(rows)):
        delimiter, rows = _detect_delimiter(head, delimiter, wrapped) or (delimiter, rows)
    header_index = _find_header(rows)
    table_rows = rows[max(header_index, 1) :]
    if _starts_with_single_word(initial_rows) and not (
        header_index and _is_table(table_rows, delimiter_is_certain=delimiter == initial_delimiter)
    ):  # The word is the name of the only column, not a title.
        if delimiter != initial_delimiter and _is_table(table_rows, delimiter_is_certain=True):
            file.emit_warning(
                f"it is taken for the header of one column, though the rows hold {delimiter!r}. "
                "If it is a title, put a blank line below it",
                rows[0].line,
            )
        delimiter, rows, header_index = initial_delimiter, initial_rows, 0
    for row in rows[:header_index]:
        if not (title := " ".join(filter(None, row.values))).startswith("#"):
            problem = f"{title!r} is taken for a title above the header, and left out"
            file.emit_warning(problem, row.line)
    header = rows[header_index]
    names = _parse_header(file, rows[header_index:], parse_names)
    named = [pair for pair in zip(header.cells, header.quoted, strict=True) if pair[0]]
    unquoted = [cell for cell, quoted in named[1:] if not quoted]
    quotes_all = all(quoted for _, quoted in named) and not all(
        re.search(NEEDS_QUOTES, cell) for cell, _ in named
    )
    padded = bool(unquoted) and all(cell.startswith(" ") for cell in unquoted)
    return CsvLayout(delimiter, names, header.line, quotes_all, padded, fenced)


def _sample_rows(head: bytes, delimiter: str, wrapped: bool) -> list[_SampleRow]:
    records = tokenize_block(head, delimiter, 1, final=False)
    if len(records.lines) <= wrapped:
        records = tokenize_block(head, delimiter, 1, final=True)
    rows: list[_SampleRow] = []
    for index in range(wrapped, len(records.lines)):
        selection = records.get_cell_slice(index)
        cells = records.cells.decode(selection)
        values = [cell.strip() for cell in cells]
        if any(values) and not (wrapped and values == ["```"]):
            error = records.errors.get(index)
            malformed = records.build_malformed(index, error) if error else None
            quoted = records.cells.quoted[selection].tolist()
            rows.append(_SampleRow(int(records.lines[index]), cells, values, quoted, malformed))
            if len(rows) == _SAMPLE_ROWS:
                break
    return rows


def _detect_delimiter(
    head: bytes, default: str, wrapped: bool
) -> tuple[str, list[_SampleRow]] | None:
    """Return a delimiter that splits most rows into several cells, and the rows that it yields."""
    lines = head[:100_000].decode(errors="replace").splitlines(keepends=True)
    # A long cell can fill the whole sample, and then only the first line shows the delimiter.
    samples = (lines[wrapped:_SAMPLE_ROWS], lines[wrapped : wrapped + 1])
    delimiters = dict.fromkeys(_sniff_delimiter("".join(sample)) or default for sample in samples)
    candidates = [
        (delimiter, rows)
        for delimiter in delimiters
        if (rows := _sample_rows(head, delimiter, wrapped)) and _get_modal_width(rows) > 1
    ]
    return max(candidates, key=lambda candidate: _is_regular(candidate[1]), default=None)


def _sniff_delimiter(sample: str) -> str | None:
    sample = re.sub(r"(?m)^(?:#.*)?\n", "", re.sub(r"\r\n?", "\n", sample))
    sample = sample[:20_000].replace("\0", "")
    if set(_DELIMITERS).isdisjoint(sample):
        return None
    import clevercsv

    dialect = clevercsv.Sniffer().detect(sample, delimiters=list(_DELIMITERS))
    return (dialect and dialect.delimiter) or None


def _get_modal_width(rows: list[_SampleRow]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]


def _get_extent(values: list[str]) -> int:
    """Return the number of cells up to the last one that is not empty."""
    return max(position for position, value in enumerate(values, 1) if value)


def _has_number(row: _SampleRow) -> bool:
    return any(map(_NUMBER.match, row.values))


def _is_padded(row: _SampleRow) -> bool:
    return any(cell.startswith(" ") for cell in row.cells[1:])


def _is_regular(rows: list[_SampleRow]) -> bool:
    """Return whether the first row has the modal width and no other delimiter outside quotes."""
    first = rows[0]
    unquoted = "".join(c for c, quoted in zip(first.cells, first.quoted, strict=True) if not quoted)
    return set(_DELIMITERS).isdisjoint(unquoted) and len(first.cells) == _get_modal_width(rows) > 1


def _starts_with_single_word(rows: list[_SampleRow]) -> bool:
    """Return whether the first row is one word, with no blank line below it."""
    first, adjacent = rows[0], len(rows) == 1 or rows[1].line == rows[0].line + 1
    return adjacent and len(first.values) == 1 and bool(re.fullmatch(r"\w+", first.values[0]))


def _is_table(rows: list[_SampleRow], *, delimiter_is_certain: bool) -> bool:
    """Return whether `rows` are evidently a header and its data, so the row above is not a header.

    The evidence is a name above a column of numbers or, if `delimiter_is_certain`, a header with no
    space after its delimiters, unlike prose.
    """
    if len(rows) < 2 or _has_number(rows[0]) or not _is_regular(rows):
        return False
    if delimiter_is_certain and not _is_padded(rows[0]):
        return True
    columns = zip(*(row.values for row in rows[1:]), strict=False)
    return any(any(column) and all(map(_NUMBER.match, filter(None, column))) for column in columns)


def _find_header(rows: list[_SampleRow]) -> int:
    """Return the header's index. Titles, comments and group labels are sparse rows above it."""
    first = rows[0]
    is_complete = all(first.values) and len(first.values) == _get_modal_width(rows)
    if is_complete and (len(first.values) > 1 or first.quoted[0]):
        # "# of items,price" is a header, but a comment can contain as many delimiters as one.
        has_comment_prefix = first.values[0].startswith("# ") and not first.quoted[0]
        below = [row for row in rows if not row.values[0].startswith("# ")]
        if not (has_comment_prefix and _is_table(below, delimiter_is_certain=_is_padded(first))):
            return 0
    width = Counter(_get_extent(row.values) for row in reversed(rows)).most_common(1)[0][0]
    for index, row in enumerate(rows[:-1]):
        first_value, value_count = row.values[0], sum(map(bool, row.values))
        # NumPy writes its header as a comment, directly above the numbers.
        is_above_names = first_value.startswith("# ") and not _has_number(rows[index + 1])
        is_comment = is_above_names or (first_value.startswith("#") and value_count != width)
        has_unnamed_index = not first_value and value_count == width - 1
        if not (is_comment or (2 * value_count <= width and not has_unnamed_index)):
            return 0 if _has_number(row) and not first.values[0].startswith("#") else index
    return len(rows) - 1 if all(row.values[0].startswith("#") for row in rows[:-1]) else 0


def _parse_header(
    file: TextFile, rows: list[_SampleRow], parse_names: Callable[[list[str]], list[str]]
) -> list[str]:
    """Return unique column names for the header `rows[0]`, without trailing empty columns."""
    header = rows[0]
    if header.malformed:
        raise header.malformed.to_error(file.name)
    pairs = zip(header.cells, header.quoted, strict=True)
    cells = parse_names([cell if quoted else cell.strip() for cell, quoted in pairs])
    names: dict[str, None] = {}
    for position, cell in enumerate(cells[: max(_get_extent(row.values) for row in rows)], 1):
        stem = cell or f"column_{position}"
        candidates = chain([stem], (f"{stem}_{suffix}" for suffix in count(2)))
        name = next(c for c in candidates if c not in names and (c == cell or c not in cells))
        names[name] = None
        if name != cell:
            problem = f"repeats the name {cell!r}" if cell else "has no name"
            file.emit_warning(f"column {position} {problem}, so it is called {name!r}", header.line)
    if len(rows) > 1 and any(
        _NUMBER.match(name) and _NUMBER.match(value)
        for name, value in zip(names, rows[1].values, strict=False)
    ):
        problem = "it is taken for the header, though it holds numbers as the rows do"
        file.emit_warning(problem, header.line)
    return list(names)
