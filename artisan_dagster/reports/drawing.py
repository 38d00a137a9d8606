"""A graph of nodes and edges, and its rendering with Graphviz."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import graphviz

from artisan_dagster.core.errors import InputError, format_choices
from artisan_dagster.core.extras import MissingDependencyError
from artisan_dagster.reports.exports import open_output_file
from artisan_dagster.store.layout import StrPath

FORMATS = ("svg", "png", "pdf", "dot")
_MAX_LINE_LENGTH = 48
_STEP_STYLE = {"shape": "box", "style": "filled", "fillcolor": "#e8e8e8"}
_DATA_STYLE = {"shape": "box", "style": "filled,rounded", "fillcolor": "#cfe5f7"}
_NODE_STYLES = {
    "step": _STEP_STYLE,
    "partial": _STEP_STYLE | {"fillcolor": "#fde2b3"},
    "failed": _STEP_STYLE | {"fillcolor": "#f6bcbc"},
    "skipped": _STEP_STYLE | {"style": "dashed"},
    "cancelled": _STEP_STYLE | {"style": "dashed"},
    "data": _DATA_STYLE,
    "metric": _DATA_STYLE | {"fillcolor": "#d5efd0"},
    "config": _DATA_STYLE | {"fillcolor": "#e6d9f2"},
    "file_ref": _DATA_STYLE | {"fillcolor": "#fbf3d0"},
    "more": {"shape": "box", "style": "dashed,rounded"},
}


@contextmanager
def _convert_missing_dot_error() -> Iterator[None]:
    try:
        yield
    except graphviz.ExecutableNotFound:
        raise MissingDependencyError(
            "Rendering a graph requires Graphviz's `dot` executable. Install it with "
            "`apt install graphviz`, `brew install graphviz` or `conda install graphviz`, "
            "or use the format 'dot', which does not require it."
        ) from None


class Digraph(graphviz.Digraph):  # type: ignore[misc]
    """A Graphviz graph that raises `MissingDependencyError` if `dot` is not installed."""

    def pipe(self, *args: Any, **kwargs: Any) -> Any:
        with _convert_missing_dot_error():
            return super().pipe(*args, **kwargs)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        with _convert_missing_dot_error():
            return super().render(*args, **kwargs)


@dataclass
class Drawing:
    """`nodes` maps a node id to its kind and label lines. `edges` maps (tail, head) to a line style."""

    nodes: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    edges: dict[tuple[str, str], str] = field(default_factory=dict)

    def to_digraph(self) -> Digraph:
        font = {"fontname": "Helvetica", "fontsize": "11"}
        graph = Digraph(graph_attr={"rankdir": "LR", "nodesep": "0.15"}, node_attr=font)
        for node, (kind, lines) in self.nodes.items():
            label = graphviz.nohtml("\\n".join(map(_escape_label, lines)))
            graph.node(node, label, **_NODE_STYLES.get(kind, _DATA_STYLE))
        for (tail, head), style in self.edges.items():
            graph.edge(tail, head, style=style, color="#666666")
        return graph


def _escape_label(text: str) -> str:
    """Truncate `text`, and escape it so that Graphviz reads no escape sequence, entity or markup."""
    text = "".join(char if char.isprintable() else " " for char in text)
    if len(text) > _MAX_LINE_LENGTH:
        text = f"{text[: _MAX_LINE_LENGTH - 18]}...{text[-15:]}"
    return text.replace("\\", "\\\\").replace("&", "&amp;")


def write_graph(
    graph: Digraph, output_path: StrPath, format: str | None, force: bool = True
) -> Path:
    """Write `graph` and return its path. `format` defaults to the path's extension, then to SVG."""
    path = Path(output_path)
    path_format = path.suffix[1:].lower()
    format = format or (path_format if path_format in FORMATS else "svg")
    if format not in FORMATS:
        raise InputError(f"Unknown format {format!r}. {format_choices(format, FORMATS)}")
    content = graph.source.encode() if format == "dot" else graph.pipe(format=format)
    if path_format != format:
        path = path.with_name(f"{path.stem if path_format in FORMATS else path.name}.{format}")
    with open_output_file(path, force) as file:
        file.write(content)
    return path
