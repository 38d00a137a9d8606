"""Graphs of one run: its steps (the macro graph), or its artifacts and executions (the micro graph)."""

from pathlib import Path
from typing import Any

import polars as pl

from artisan_dagster.core import identity
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.extras import import_optional
from artisan_dagster.core.records import Status, StepRecord, Stream
from artisan_dagster.reports.drawing import Digraph, Drawing, write_graph
from artisan_dagster.reports.tracing import trace_lineage
from artisan_dagster.store import lineage
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.run_view import RunView

MAX_ARTIFACTS = 60


def _build_step_node(step: StepRecord) -> tuple[str, list[str]]:
    lines = [f"({step.step_number}) {step.step_name}"]
    if step.status == Status.SUCCEEDED:
        return "step", lines
    note = f"{step.failed_count:,} failed" if step.failed_count else step.status.value
    return step.status.value, [*lines, note]


def _get_output_node_id(stream: Stream) -> str:
    return (
        "o" + identity.compute_digest("port", stream.step_id or stream.stream_id, stream.role)[:12]
    )


def build_macro_drawing(view: RunView) -> Drawing:
    """Draw each step and its outputs. Implicit inputs have dashed edges."""
    drawing = Drawing()
    for step in view.steps:
        node = f"s{step.step_id}"
        drawing.nodes[node] = _build_step_node(step)
        for role, stream in view.get_outputs(step).items():
            kind = stream.artifact_type
            drawing.nodes[_get_output_node_id(stream)] = kind, [role, f"{stream.count:,} {kind}"]
            drawing.edges[node, _get_output_node_id(stream)] = "solid"
        implicit_streams = [stream for stream in step.implicit_inputs if stream.made]
        for streams, style in ((implicit_streams, "dashed"), (step.wired, "solid")):
            for stream in streams:
                input_node = stream.artifact_type, [f"{stream.count:,} {stream.artifact_type}"]
                drawing.nodes.setdefault(_get_output_node_id(stream), input_node)
                drawing.edges[_get_output_node_id(stream), node] = style
    return drawing


def build_micro_drawing(
    view: RunView,
    max_step: int | None = None,
    focus: str | None = None,
    max_artifacts: int = MAX_ARTIFACTS,
) -> Drawing:
    """Draw artifacts and the executions between them.

    The omitted artifacts of each output are collapsed into one placeholder node.
    """
    if max_artifacts < 1:
        raise InputError(f"max_artifacts must be at least 1, not {max_artifacts}.")
    steps = [step for step in view.steps if max_step is None or step.step_number <= max_step]
    step_ids = {step.step_id for step in steps}
    streams = [
        s
        for s in view.created_streams
        if s.made and view.get_top_level_step(s.step_id).step_id in step_ids
    ]
    stream_ids = [view.catalog.read_stream(stream) for stream in streams]
    if focus is not None:
        traces = (trace_lineage(view, focus, forward=forward) for forward in (False, True))
        focus_ids = [artifact_id for traced in traces for artifact_id in traced.artifacts]
        visible_by_stream = [ids.filter(ids.is_in(focus_ids)) for ids in stream_ids]
    else:
        all_fit = sum(map(len, stream_ids)) <= max_artifacts
        limit_per_stream = max_artifacts if all_fit else max(max_artifacts // len(stream_ids), 1)
        visible_by_stream = [ids.head(limit_per_stream) for ids in stream_ids]

    drawing, visible = Drawing(), pl.concat([to_id_series([]), *visible_by_stream])
    descriptions = view.catalog.describe_artifacts(visible, "name", "extension", "artifact_type")
    drawing.nodes |= {
        i: (kind, [name + extension]) for i, name, extension, kind in descriptions.rows()
    }
    edges = lineage.find_stored_parents(view.catalog, visible.unique(maintain_order=True))
    node_assignments = [visible.to_frame("parent_id").with_columns(node="parent_id")]
    for stream, ids, visible_ids in zip(streams, stream_ids, visible_by_stream, strict=True):
        omitted = ids.filter(~ids.is_in(visible_ids.implode())).to_frame("parent_id")
        if omitted.height and (
            focus is None or omitted.filter(match_values("parent_id", edges["parent_id"])).height
        ):
            lines = [f"{omitted.height:,} more", f"{stream.step_name}: {stream.role}"]
            drawing.nodes[_get_output_node_id(stream)] = "more", lines
            node_assignments.append(omitted.with_columns(node=pl.lit(_get_output_node_id(stream))))
    nodes = pl.concat(node_assignments).unique("parent_id", keep="first")
    grouped = (
        edges.join(nodes, on="parent_id")
        .group_by("artifact_id")
        .agg(pl.col("node").unique().sort())
    )
    parents: dict[str, list[str]] = dict(grouped.rows())

    outputs_by_step: dict[str, set[str]] = {}
    for stream, visible_ids in zip(streams, visible_by_stream, strict=True):
        step = view.records[stream.step_id]
        if stream.role not in step.outputs:  # Source file references have no producing execution.
            continue
        siblings = outputs_by_step.setdefault(step.step_id, set())
        siblings.update(visible_ids)
        for artifact in visible_ids:
            sources = parents.get(artifact, [])
            tails = (
                sources
                if sources and siblings.issuperset(sources)
                else [_add_execution_node(drawing, step, sources)]
            )
            drawing.edges |= {(tail, artifact): "solid" for tail in tails}
        if _get_output_node_id(stream) in drawing.nodes and focus is None:
            input_placeholders = [
                _get_output_node_id(s)
                for s in step.wired
                if _get_output_node_id(s) in drawing.nodes
            ]
            drawing.edges[
                _add_execution_node(drawing, step, input_placeholders), _get_output_node_id(stream)
            ] = "solid"
    for step in steps:
        if passthroughs := [
            stream for stream in view.get_outputs(step).values() if not stream.made
        ]:
            passed = (
                nodes.filter(match_values("parent_id", view.get_artifact_ids(passthroughs)))["node"]
                .unique()
                .sort()
            )
            if len(passed) or focus is None:
                kind, lines = _build_step_node(step)
                lines.append(f"{sum(stream.count for stream in passthroughs):,} passed")
                drawing.nodes[f"s{step.step_id}"] = kind, lines
                drawing.edges |= {(node, f"s{step.step_id}"): "dashed" for node in passed}
    return drawing


def _add_execution_node(drawing: Drawing, step: StepRecord, sources: list[str]) -> str:
    node = "e" + identity.compute_digest("execution", step.step_id, sources)[:12]
    drawing.nodes[node] = "step", _build_step_node(step)[1][:1]
    drawing.edges |= {(source, node): "solid" for source in sources}
    return node


def build_macro_graph(delta_root: StrPath, *, pipeline_run_id: str | None = None) -> Digraph:
    """Return a `graphviz.Digraph` of a run's steps and outputs. Notebooks render it inline."""
    return build_macro_drawing(RunView.open(delta_root, pipeline_run_id)).to_digraph()


def build_micro_graph(
    delta_root: StrPath,
    max_step: int | None = None,
    *,
    focus: str | None = None,
    max_artifacts: int = MAX_ARTIFACTS,
    pipeline_run_id: str | None = None,
) -> Digraph:
    """Return a `graphviz.Digraph` of a run's artifacts and executions, up to the step `max_step`.

    A run with more than `max_artifacts` shows the first few of each output and counts the rest.
    `focus`, a name or an id, shows only that artifact with its ancestors and descendants.

    Example:
        build_micro_graph("runs/delta", focus="sample_007")
    """
    view = RunView.open(delta_root, pipeline_run_id)
    return build_micro_drawing(view, max_step, focus, max_artifacts).to_digraph()


def render_macro_graph(
    delta_root: StrPath, output_path: StrPath, format: str | None = None, **options: Any
) -> Path:
    """Write `build_macro_graph` as svg, png, pdf or dot, and return the file's path."""
    return write_graph(build_macro_graph(delta_root, **options), output_path, format)


def render_micro_graph(
    delta_root: StrPath,
    output_path: StrPath,
    format: str | None = None,
    max_step: int | None = None,
    **options: Any,
) -> Path:
    """Write `build_micro_graph` as svg, png, pdf or dot, and return the file's path."""
    return write_graph(build_micro_graph(delta_root, max_step, **options), output_path, format)


def render_micro_graph_steps(
    delta_root: StrPath,
    output_dir: StrPath,
    format: str = "svg",
    *,
    pipeline_run_id: str | None = None,
    **options: Any,
) -> list[Path]:
    """Write the micro graph up to each step, as `step_00.svg` and so on."""
    view = RunView.open(delta_root, pipeline_run_id)
    return [
        write_graph(
            build_micro_drawing(view, n, **options).to_digraph(),
            Path(output_dir, f"step_{n:02}"),
            format,
        )
        for n in sorted({step.step_number for step in view.steps})
    ]


def get_max_step_number(delta_root: StrPath, *, pipeline_run_id: str | None = None) -> int:
    """Return the number of a run's last step."""
    return RunView.open(delta_root, pipeline_run_id).steps[-1].step_number


def display_provenance_stepper(
    delta_root: StrPath,
    output_dir: StrPath | None = None,
    *,
    pipeline_run_id: str | None = None,
    **options: Any,
) -> Any:
    """Return a notebook widget with a slider that selects the last step of the micro graph.

    With `output_dir`, the images are also written there. `options` are `focus` and `max_artifacts`.
    """
    widgets = import_optional("ipywidgets", "notebook")
    view = RunView.open(delta_root, pipeline_run_id)
    if output_dir is not None:
        render_micro_graph_steps(delta_root, output_dir, pipeline_run_id=view.run_id, **options)
    numbers = sorted({step.step_number for step in view.steps})
    slider, image = widgets.SelectionSlider(options=numbers, description="Step"), widgets.HTML()

    def update_image(_: Any = None) -> None:
        svg = (
            build_micro_drawing(view, slider.value, **options)
            .to_digraph()
            .pipe(format="svg")
            .decode()
        )
        image.value = svg[svg.index("<svg") :]

    slider.observe(update_image, names="value")
    update_image()
    return widgets.VBox([slider, image])
