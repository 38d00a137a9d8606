"""Small charts for asset pages, in colours that suit Dagster's light and dark themes."""

import base64
from typing import Any

import dagster as dg
import polars as pl

_BINS, _BIN_WIDTH, _HEIGHT = 20, 18, 40


def render_histogram(values: pl.Series) -> dg.MetadataValue[Any]:
    """Render finite `values` as a compact SVG: Dagster hides Markdown of 1,000+ characters."""
    low, high = values.sort().gather([0, -1])
    # Halve the values so that `high - low` cannot overflow.
    normalized = (values / 2 - low / 2) / ((high / 2 - low / 2) or 1)
    counts = dict((normalized * _BINS).cast(pl.Int64).clip(0, _BINS - 1).value_counts().rows())
    maximum, width = max(counts.values()), _BINS * _BIN_WIDTH
    bars = "".join(
        f"M{index * _BIN_WIDTH + _BIN_WIDTH // 2} {_HEIGHT}v-{max(_HEIGHT * count // maximum, 1)}"
        for index, count in sorted(counts.items())
    )
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width + 90}" height="{_HEIGHT + 15}" '
        'font-family="sans-serif" font-size="11" fill="#858ba3">'
        f'<path stroke="#6c5ce7" stroke-width="{_BIN_WIDTH - 2}" d="{bars}"/>'
        f'<path d="M0 {_HEIGHT}h{width}v1H0"/><text x="{width + 6}" y="9">peak {maximum:,}</text>'
        f'<text y="{_HEIGHT + 14}">{low:.4g}</text>'
        f'<text x="{width}" y="{_HEIGHT + 14}" text-anchor="end">{high:.4g}</text></svg>'
    )
    encoded = base64.b64encode(svg.encode()).decode()
    return dg.MetadataValue.md(f"![Histogram](data:image/svg+xml;base64,{encoded})")


def render_bar(count: int, maximum: int) -> str:
    """Render `count / maximum` as a text bar for a table cell."""
    return "█" * -(-_BINS * count // max(maximum, 1))
