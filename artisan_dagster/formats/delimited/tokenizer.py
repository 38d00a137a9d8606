"""The CSV tokenizer, shared by `read_table` and `read_rows`. It splits text into records and cells.

Library parsers do not report which cells were quoted or on which line a record starts, and they
continue past a misplaced quote. This one computes byte offsets with NumPy, so a caller can build
Arrow columns without creating a Python object per cell.

A cell is quoted if, apart from surrounding spaces, it is enclosed in quotes and every inner quote
is doubled. Any other cell is literal text. If such a cell starts with a quote, the rest of its line
is an error, unless the delimiter is a tab: many TSV files use no quoting at all.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from artisan_dagster.formats.errors import MalformedLine
from artisan_dagster.formats.text_decoding import MAX_ROW_BYTES, NOT_UTF8, TextFile

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

_QUOTE, _CR, _LF, _SPACE = b'"\r\n '
_MISQUOTED = 'a quote is left open or misplaced. Inside a quoted value, write a quote as ""'


class Cells(NamedTuple):
    """Cell i is `text[starts[i]:ends[i]]`: valid UTF-8, with its quoting removed."""

    text: bytes
    starts: Indices
    ends: Indices
    quoted: Mask

    def decode(self, selection: slice | Indices) -> list[str]:
        bounds = zip(self.starts[selection].tolist(), self.ends[selection].tolist(), strict=True)
        return [self.text[start:end].decode() for start, end in bounds]

    def find_nonblank(self) -> Mask:
        """Return which cells contain a character other than a space or a tab."""
        nonblank = self.starts < self.ends
        nonblank[nonblank] = (
            _skip_padding(self.text, self.starts[nonblank], b" \t") < self.ends[nonblank]
        )
        return nonblank


@dataclass(frozen=True)
class Records:
    """Complete records. Record i has `widths[i]` cells, from index `first_cells[i]` of `cells`.

    It starts on line `lines[i]`, and its source is `raw[offsets[i]:offsets[i + 1]]`. `errors` maps
    a record's index to its quoting or encoding error.
    """

    cells: Cells
    first_cells: Indices
    widths: Indices
    lines: Indices
    errors: dict[int, str]
    raw: bytes
    offsets: Indices
    next_line: int

    def get_cell_slice(self, index: int) -> slice:
        return slice(self.first_cells[index], self.first_cells[index] + self.widths[index])

    def build_malformed(self, index: int, error: str) -> MalformedLine:
        raw = self.raw[self.offsets[index] : self.offsets[index + 1]]
        return MalformedLine.from_bytes(self.lines[index], error, raw)


class _Segments(NamedTuple):
    """The byte ranges between delimiters and line terminators, whether or not those are quoted."""

    starts: Indices
    ends: Indices
    next_starts: Indices
    ends_line: Mask


class _QuotedSpans(NamedTuple):
    """The cells that start with a quote: their segment indices and the offsets of their quotes."""

    first_segments: Indices
    last_segments: Indices
    opening: Indices
    closing: Indices
    valid: Mask
    misquoted: Mask


def iter_records(file: TextFile, delimiter: str) -> Iterator[Records]:
    """Tokenize `file` block by block. A record that spans blocks is yielded with its last block."""
    pending: list[bytes] = []
    line, incomplete_bytes = 1, 0
    for block in file.iter_blocks():
        pending.append(block)
        # Doubling the buffer before each retry keeps the scans of a long cell linear in total.
        if sum(map(len, pending)) < 2 * incomplete_bytes:
            continue
        records = tokenize_block(b"".join(pending), delimiter, line, final=False)
        yield records
        line, pending = records.next_line, [records.raw[records.offsets[-1] :]]
        if (incomplete_bytes := len(pending[0])) > MAX_ROW_BYTES:
            error = f"a quote is still open after {MAX_ROW_BYTES >> 20} MB"
            raise MalformedLine.from_bytes(line, error, pending[0]).to_error(file.name)
    if remainder := b"".join(pending):
        yield tokenize_block(remainder, delimiter, line, final=True)


def tokenize_block(raw: bytes, delimiter: str, first_line: int, *, final: bool) -> Records:
    """Tokenize complete lines that start at a record boundary.

    Unless `final`, a last record whose quote is still open is left for the next call.
    """
    text = _replace_invalid_bytes(raw)
    segments = _split_segments(text, delimiter)
    quotes = np.flatnonzero(np.frombuffer(text, np.uint8) == _QUOTE)
    spans = _match_quotes(text, quotes, segments, strict=delimiter != "\t", final=final)

    # A separator inside a span ends no cell.
    depth = np.zeros(len(segments.ends) + 1, np.int8)
    depth[spans.first_segments] += 1
    depth[spans.last_segments] -= 1
    last_segments = np.flatnonzero(depth[:-1].cumsum(dtype=np.int8) == 0)
    last_cells = np.flatnonzero(segments.ends_line[last_segments])
    cell_bounds = np.append(0, last_cells + 1)
    last_segments = last_segments[: cell_bounds[-1]]

    record_ends = last_segments[last_cells]
    offsets = np.append(0, segments.next_starts[record_ends])
    lines = first_line + np.append(0, segments.ends_line.cumsum()[record_ends])
    misquoted = np.searchsorted(record_ends, spans.last_segments[spans.misquoted])
    errors = dict.fromkeys(misquoted.tolist(), _MISQUOTED)
    if text is not raw:
        replaced = np.flatnonzero(np.frombuffer(text, np.uint8) != np.frombuffer(raw, np.uint8))
        invalid = np.searchsorted(offsets, replaced[replaced < offsets[-1]], "right") - 1
        errors |= dict.fromkeys(invalid.tolist(), NOT_UTF8)
    cells = _extract_cells(text, quotes, segments, spans, last_segments)
    widths, next_line = np.diff(cell_bounds), int(lines[-1])
    return Records(cells, cell_bounds[:-1], widths, lines[:-1], errors, raw, offsets, next_line)


def _replace_invalid_bytes(raw: bytes) -> bytes:
    """Return `raw` itself if it is UTF-8. One `?` per invalid byte preserves the offsets."""
    try:
        raw.decode()
    except UnicodeDecodeError:
        return raw.decode(errors="surrogateescape").encode(errors="replace")
    return raw


def _split_segments(text: bytes, delimiter: str) -> _Segments:
    data, delimiter_bytes = np.frombuffer(text, np.uint8), delimiter.encode()
    is_terminator, has_cr = data == _LF, _CR in text
    if has_cr:
        is_cr = data == _CR
        is_terminator[1:] &= ~is_cr[:-1]
        is_terminator |= is_cr
    is_delimiter = data == delimiter_bytes[0]
    for shift, byte in enumerate(delimiter_bytes[1:], 1):
        is_delimiter[:-shift] &= data[shift:] == byte
    if delimiter == " ":  # Columns aligned with spaces: only the first space after a value counts.
        is_delimiter &= ~np.isin(np.roll(data, 1), [_SPACE, _CR, _LF])
    ends = np.flatnonzero(is_terminator | is_delimiter)
    ends_line = is_terminator[ends]
    next_starts = ends + np.where(ends_line, 1, len(delimiter_bytes))
    if has_cr:
        next_starts += is_cr[ends] & (data.take(ends + 1, mode="clip") == _LF)
    return _Segments(np.append(0, next_starts)[:-1], ends, next_starts, ends_line)


def _match_quotes(
    text: bytes, quotes: Indices, segments: _Segments, *, strict: bool, final: bool
) -> _QuotedSpans:
    """Find the extent of each cell that starts with a quote. `quotes` has every quote's offset."""
    if not len(quotes):
        no_flags = np.zeros(0, np.bool_)
        return _QuotedSpans(quotes, quotes, quotes, quotes, no_flags, no_flags)
    content_starts = _skip_padding(text, segments.starts, b" ")
    data = np.frombuffer(text, np.uint8)
    first = np.flatnonzero(data[content_starts] == _QUOTE)
    opening = content_starts[first]
    # A space, two quotes and a letter never open a cell. They abound in cells that contain JSON.
    is_literal = (opening > segments.starts[first]) & (data[opening + 1] == _QUOTE)
    is_literal &= data.take(opening + 2, mode="clip") > _QUOTE
    is_literal &= opening + 2 < segments.ends[first]
    first, opening = first[~is_literal], opening[~is_literal]
    closing = _find_closing_quotes(quotes, opening)
    is_open = closing < 0
    last = np.searchsorted(segments.ends, closing)
    valid = ~is_open & (_skip_padding(text, closing + 1, b" ") >= segments.ends[last])
    is_pending = is_open & (not final)
    misquoted = ~valid & ~is_pending & (opening == segments.starts[first]) & strict
    last[~valid] = first[~valid]
    line_ends = np.flatnonzero(segments.ends_line)
    last[misquoted] = line_ends[np.searchsorted(line_ends, first[misquoted])]
    last[is_pending] = len(segments.ends)
    outermost = _find_outermost(first, last)
    fields = (first, last, opening, closing, valid, misquoted)
    return _QuotedSpans._make(field[outermost] for field in fields)


def _find_closing_quotes(quotes: Indices, opening: Indices) -> Indices:
    """Return the offset of the quote that closes each of `opening`, or -1 if there is none.

    Escaped quotes come in adjacent pairs. So the closing quote is the first that ends a run of
    quotes and whose index in `quotes` has the opposite parity to that of the opening quote.
    """
    opening_indices = np.searchsorted(quotes, opening)
    run_ends = np.flatnonzero(np.append(quotes[1:] != quotes[:-1] + 1, True))
    closing, is_odd = np.empty_like(opening), (run_ends & 1).astype(np.bool_)
    for parity in (0, 1):
        candidates = np.append(quotes[run_ends[~is_odd if parity else is_odd]], -1)
        selected = opening_indices & 1 == parity
        closing[selected] = candidates[np.searchsorted(candidates[:-1], opening[selected])]
    return closing


def _find_outermost(first: Indices, last: Indices) -> Mask:
    """Return which spans start a cell. The others start inside an earlier cell's quotes."""
    outermost = np.ones(len(first), np.bool_)
    enclosing = np.flatnonzero(first[1:] <= last[:-1])
    successors = np.searchsorted(first, last[enclosing], "right")
    next_outermost = 0
    for index, successor in zip(enclosing.tolist(), successors.tolist(), strict=True):
        if index >= next_outermost:
            outermost[index + 1 : successor] = False
            next_outermost = successor
    return outermost


def _extract_cells(
    text: bytes, quotes: Indices, segments: _Segments, spans: _QuotedSpans, last_segments: Indices
) -> Cells:
    """Return the cells that end with `last_segments`, without enclosing or escaping quotes."""
    starts = np.append(0, segments.next_starts[last_segments])[:-1]
    ends, quoted = segments.ends[last_segments], np.zeros(len(last_segments), np.bool_)
    span_cells = np.searchsorted(last_segments, spans.last_segments)
    selected = spans.valid & (span_cells < len(ends))
    quoted_cells = span_cells[selected]
    quoted[quoted_cells] = True
    starts[quoted_cells], ends[quoted_cells] = spans.opening[selected] + 1, spans.closing[selected]
    if len(quotes) > 2 * len(quoted_cells):
        bounds = np.column_stack([starts[quoted_cells], ends[quoted_cells]]).ravel()
        run_lengths = np.diff(np.searchsorted(quotes, bounds), prepend=0, append=len(quotes))
        escapes = quotes[np.repeat(np.arange(len(run_lengths)) & 1 == 1, run_lengths)][::2]
        if len(escapes):
            text = np.delete(np.frombuffer(text, np.uint8), escapes).tobytes()
            starts -= np.searchsorted(escapes, starts)
            ends -= np.searchsorted(escapes, ends)
    return Cells(text, starts, ends, quoted)


def _skip_padding(text: bytes, offsets: Indices, padding: bytes) -> Indices:
    """Advance each offset to the next byte that is not in `padding`."""
    data, is_padding = np.frombuffer(text, np.uint8), np.zeros(256, np.bool_)
    is_padding[list(padding)] = True
    offsets = offsets + is_padding[data[offsets]]
    # Runs of several bytes are rare enough for a Python loop.
    remaining = np.flatnonzero(is_padding[data[offsets]])
    match_run = re.compile(b"[%b]+" % padding).match
    runs = (match_run(text, offset) for offset in offsets[remaining].tolist())
    offsets[remaining] = [run.end() for run in runs if run]
    return offsets
