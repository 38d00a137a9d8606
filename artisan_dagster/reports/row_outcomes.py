"""Traces a row through a run's row steps, following changes of its row key."""

import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core.errors import InputError
from artisan_dagster.core.records import StepRecord
from artisan_dagster.formats.json_marks import encode_json_text, get_text_paths
from artisan_dagster.rows.api.events import ADDED, CHANGED, DROPPED
from artisan_dagster.rows.table import columns
from artisan_dagster.rows.table.columns import (
    IDENTITY,
    OCCURRENCE,
    ROW_KEY,
    SOURCE_ID,
    SOURCE_LOCATOR,
)
from artisan_dagster.rows.table.row_table import RowTable
from artisan_dagster.store.frames import match_values, to_id_series
from artisan_dagster.store.row_events import get_events_ids, iter_step_events
from artisan_dagster.store.run_view import RunView

SELECTOR_FORMATS = "FILE:LINE, COLUMN=VALUE, or a row key prefix with an optional #OCCURRENCE"
_LOCATION_PATTERN = re.compile(r"(.+):(\d{1,15})")
_KEY_PATTERN = re.compile(r"([0-9a-f]{8,64})(?:#(\d{1,9}))?")
_EXCERPT_LENGTH = 200

Identity = tuple[str, int]


@dataclass
class RowHistory:
    """The history of one row up to one final table. `row_key` and `occurrence` are its initial ones.

    `outcome` is `kept`, `dropped`, or `unfinished` if a later step did not succeed. The event of a
    duplicate has `related`, the source of the row that was kept.
    """

    row_key: str
    occurrence: int
    source: str
    excerpt: str
    outcome: str = "kept"
    last_step: str = ""
    events: list[dict[str, Any]] = field(default_factory=list)


def find_final_tables(view: RunView) -> list[RowTable]:
    """Return the row tables of a run that are not the input of a successful row step."""
    steps = [record for record in view.records.values() if "rows" in record.metadata]
    consumed_step_ids = {stream.step_id for record in steps for stream in record.wired}
    final_steps = (record for record in steps if record.step_id not in consumed_step_ids)
    return [
        RowTable(view.catalog, step.outputs["rows"], view.store.history) for step in final_steps
    ]


def trace_rows(
    view: RunView, selector: str, limit: int | None = None
) -> tuple[list[RowHistory], int]:
    """Return up to `limit` histories of the rows matching `selector`, and the number omitted."""
    histories: list[RowHistory] = []
    match_count = 0
    for table in find_final_tables(view):
        tracer = _RowTracer(view, table)
        origins = tracer.find_origins(selector)
        unfinished = any(
            stream.step_id == table.stream.step_id and not record.success
            for record in view.records.values()
            for stream in record.wired
            if record.outputs.keys() >= {"rows", "events"}
        )
        match_count += len(origins)
        remaining = None if limit is None else max(limit - len(histories), 0)
        histories += tracer.build_histories(
            origins[:remaining], "unfinished" if unfinished else "kept"
        )
    if not match_count:
        raise InputError(
            f"The run {view.run_id} has no row {selector!r}. Specify a row as {SELECTOR_FORMATS}. LINE is "
            "the row's first line in the file."
        )
    return histories, match_count - len(histories)


class _RowTracer:
    """Traces rows through the steps that produced `table`.

    A row's origin is the index of the step that ingested or added it, and its identity in that step.
    """

    def __init__(self, view: RunView, table: RowTable) -> None:
        self.view, self.table, self.steps = view, table, table.steps

    @cached_property
    def _files(self) -> pl.DataFrame:
        """The source `path` and exclusive `end` row position of each part of the ingested table."""
        catalog, parts = self.table.catalog, []
        shards = catalog.read_stream(self.steps[0].outputs[ArtifactTypes.ROWS])
        for shard, text in catalog.describe_artifacts(shards, "metadata").rows():
            metadata = json.loads(text)
            parts += metadata.get("parts", [(shard, metadata["rows"])])
        ids, row_counts = zip(*parts, strict=True)
        return pl.DataFrame(
            {
                "path": self._get_source_paths(to_id_series(ids)),
                "end": pl.Series(row_counts).cum_sum(),
            }
        )

    def _get_source_paths(self, ids: pl.Series) -> list[str]:
        sources = self.view.find_source_paths(to_id_series(ids))
        return [paths[0] if len(paths := sources.get(id_, [])) == 1 else "" for id_ in ids]

    def _get_paths_at_positions(self, positions: pl.Series) -> list[str]:
        part_indices = self._files["end"].search_sorted(positions.cast(pl.Int64), side="right")
        return self._files["path"].gather(part_indices).to_list()

    def _open_table(self, step_index: int) -> RowTable:
        return RowTable(self.table.catalog, self.steps[step_index].outputs[ArtifactTypes.ROWS])

    def _read_events(self, step: StepRecord, where: pl.Expr) -> list[dict[str, Any]]:
        return pl.concat(iter_step_events(self.table.catalog, step, where)).to_dicts()

    def _find_rows(self, step_index: int, names: list[str], where: pl.Expr) -> pl.DataFrame:
        """Return the identities and positions of the rows that match `where` in one step's table."""
        matches, start = [], 0
        for batch in self._open_table(step_index).batches(list(dict.fromkeys([*IDENTITY, *names]))):
            rows = pl.DataFrame(batch).with_row_index(columns.PREFIX, start)
            matches.append(rows.filter(where).select(*IDENTITY, columns.PREFIX))
            start += batch.num_rows
        return pl.concat(matches)

    def find_origins(self, selector: str) -> list[tuple[int, Identity]]:
        """Return the origin of each row that matches `selector`."""
        if "=" in selector and selector.partition("=")[0] in self.table.schema.names:
            return self._find_by_value(*selector.split("=", 1))
        if location := _LOCATION_PATTERN.fullmatch(selector):
            return self._find_by_location(location[1], int(location[2]))
        if key := _KEY_PATTERN.fullmatch(selector):
            return self._find_by_key(key[1], int(key[2]) if key[2] else None)
        if "=" in selector:
            columns.require_columns(self.table.schema.names, [selector.partition("=")[0]])
        return []

    def _find_by_location(self, file: str, line: int) -> list[tuple[int, Identity]]:
        name, path_suffix = os.path.basename(file), os.sep + os.path.normpath(file).lstrip(os.sep)
        where = (pl.col(SOURCE_ID) == name) & (pl.col(SOURCE_LOCATOR) == str(line))
        rows = self._find_rows(0, [SOURCE_ID, SOURCE_LOCATOR], where)
        candidates = [
            *zip(
                rows[IDENTITY].rows(),
                self._get_paths_at_positions(rows[columns.PREFIX]),
                strict=True,
            ),
            *self._find_malformed_lines(
                pl.col("reason").str.starts_with(f"{name}:{line}: ")
            ).items(),
        ]
        return [
            (0, row)
            for row, path in candidates
            if name == file
            or os.path.abspath(path).endswith(path_suffix)
            or os.path.abspath(path) == os.path.abspath(file)
        ]

    def _find_malformed_lines(self, where: pl.Expr) -> dict[Identity, str]:
        """Return the source path of each malformed line that matches `where`, by row identity."""
        catalog = self.table.catalog
        where &= match_values("events_id", get_events_ids(catalog, self.steps[:1]))
        events = catalog.read("row_events", lambda rows: rows.filter(where))
        identities = events.select("row_key", "occurrence").rows()
        return dict(zip(identities, self._get_source_paths(events["events_id"]), strict=True))

    def _find_by_value(self, name: str, value: str) -> list[tuple[int, Identity]]:
        """Search the table of every step that can have introduced `value` in the column `name`."""
        origins: list[tuple[int, Identity]] = []
        for step_index, step in enumerate(self.steps):
            counts, schema = step.metadata["rows"], self._open_table(step_index).schema
            column_existed = step_index and name in self._open_table(step_index - 1).schema.names
            edit_count = (
                counts["rows_changed"] + counts["rows_added"] + counts["rows_split_assigned"]
            )
            if name in schema.names and (edit_count or not column_existed):
                dtype = pl.DataFrame(schema.empty_table().select([name])).dtypes[0]
                if dtype.is_nested():
                    raise InputError(
                        f"Column {name!r} contains lists or objects. Select the row by another column."
                    )
                # In a mixed-type column, the string 42 is stored as the JSON text "42".
                mixed = () in get_text_paths(schema.field(name))
                representations = [value, encode_json_text(value)] if mixed else [value]
                where = pl.col(name).cast(pl.String).is_in(representations)
                where |= (
                    pl.col(name) == pl.lit(value).cast(dtype, strict=False)
                    if dtype.is_float()
                    else False
                )
                origins += self._resolve_origins(
                    step_index, self._find_rows(step_index, [name], where).select(IDENTITY).rows()
                )
        return list(dict.fromkeys(origins))

    def _find_by_key(self, prefix: str, occurrence: int | None) -> list[tuple[int, Identity]]:
        origins: list[tuple[int, Identity]] = []
        for step_index, step in enumerate(self.steps):
            if step_index:
                events = self._read_events(step, pl.col("new_row_key").str.starts_with(prefix))
                rows = [(event["new_row_key"], event["new_occurrence"]) for event in events]
            else:
                where = pl.col(ROW_KEY).str.starts_with(prefix)
                rows = self._find_rows(0, [], where).select(IDENTITY).rows()
                malformed_events = self._read_events(
                    step, pl.col("row_key").str.starts_with(prefix)
                )
                rows += [(event["row_key"], event["occurrence"]) for event in malformed_events]
            origins += self._resolve_origins(
                step_index, [row for row in rows if occurrence in (None, row[1])]
            )
        return list(dict.fromkeys(origins))

    def _resolve_origins(self, step_index: int, rows: list[Identity]) -> list[tuple[int, Identity]]:
        """Trace `rows` backward through their key changes, to the step that ingested or added them."""
        origins = [(0, row) for row in rows]
        for index in range(step_index, 0, -1) if rows else ():
            where = pl.col("new_row_key").is_in([row[0] for _, row in origins])
            events_by_new_identity = {
                (event["new_row_key"], event["new_occurrence"]): event
                for event in self._read_events(self.steps[index], where)
            }
            for row_index, (origin_step_index, row) in enumerate(origins):
                if not origin_step_index and (event := events_by_new_identity.get(row)):
                    previous_identity = (event["row_key"], event["occurrence"])
                    origins[row_index] = (index if event["kind"] == ADDED else 0, previous_identity)
        return origins

    def _describe_origins(self, origins: list[tuple[int, Identity]]) -> list[tuple[str, str]]:
        """Return the source location and a content excerpt of each row at its origin."""
        descriptions = {}
        for step_index in {step_index for step_index, _ in origins}:
            where = pl.col(ROW_KEY).is_in([row[0] for _, row in origins])
            table = self._open_table(step_index)
            positions = self._find_rows(step_index, [], where)[columns.PREFIX]
            files = [""] * len(positions) if step_index else self._get_paths_at_positions(positions)
            for row, file in zip(table.take(positions).to_pylist(), files, strict=True):
                file = file if os.path.basename(file) == row[SOURCE_ID] else row[SOURCE_ID]
                added = f"added by {self.steps[step_index].step_key}"
                source = f"{file}:{row[SOURCE_LOCATOR]}" if file else added
                text = " | ".join(str(row[name]) for name in table.content_columns)
                descriptions[step_index, (row[ROW_KEY], row[OCCURRENCE])] = (
                    source,
                    text[:_EXCERPT_LENGTH],
                )
        return [descriptions.get(origin, ("", "")) for origin in origins]

    def build_histories(
        self, origins: list[tuple[int, Identity]], default_outcome: str
    ) -> list[RowHistory]:
        histories = [
            RowHistory(*row, *description, default_outcome, self.steps[-1].step_key)
            for (_, row), description in zip(origins, self._describe_origins(origins), strict=True)
        ]
        identities = [row for _, row in origins]
        for step_index, step in enumerate(self.steps) if origins else ():
            events = self._read_events(
                step, pl.col("row_key").is_in([row[0] for row in identities])
            )
            by_row = {(event["row_key"], event["occurrence"]): event for event in events}
            duplicates = []
            for row_index, history in enumerate(histories):
                event = by_row.get(identities[row_index])
                if not event or history.outcome == DROPPED or step_index < origins[row_index][0]:
                    continue
                history.events.append(event := {"step": step.step_key} | event)
                if event["kind"] == DROPPED:
                    history.outcome, history.last_step = DROPPED, step.step_key
                elif event["kind"] == CHANGED:
                    identities[row_index] = event["new_row_key"], event["new_occurrence"]
                duplicates += [event] if event["related_row_key"] else []
            related = [(e["related_row_key"], e["related_occurrence"]) for e in duplicates]
            sources = self._describe_origins(self._resolve_origins(step_index - 1, related))
            for event, (source, _) in zip(duplicates, sources, strict=True):
                event["related"] = source
        return histories
