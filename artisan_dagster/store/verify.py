"""Checks a store's hashes and references."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from artisan_dagster.artifacts.registry import ArtifactTypes
from artisan_dagster.core import identity
from artisan_dagster.core.errors import ArtisanError, format_names
from artisan_dagster.core.records import Persistence
from artisan_dagster.storage.blobs import IN_FILE
from artisan_dagster.store import frames, retention
from artisan_dagster.store.frames import match_values
from artisan_dagster.store.layout import StrPath
from artisan_dagster.store.quarantine import list_quarantine_reasons
from artisan_dagster.store.store import Store

_SLICE_SIZE = 20_000
_UNIQUE_COLUMNS = {
    "contents": ["content_hash"],
    "artifacts": ["artifact_id"],
    "discarded": ["artifact_id"],
    "executions": ["unit_key", "finished_at"],
    "streams": ["stream_id", "position"],
    "steps": ["step_id"],
}
_HASHED_COLUMNS = [
    "artifact_type",
    "name",
    "extension",
    "content_hash",
    "metadata",
    "fields",
    "parents",
    "occurrence",
]


@dataclass
class VerifyReport:
    """`problems` has a line for each kind of damage found. `rows` counts what was checked."""

    problems: list[str] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(delta_root: StrPath) -> VerifyReport:
    """Read an entire store, and check every hash and every reference. It writes nothing.

    Example:
        assert verify("runs/delta").ok
    """
    checker = _Checker(Store(delta_root))
    # A row is committed after everything that it refers to. Checking the tables in the reverse
    # order is therefore correct even while another process writes.
    for check in (
        checker.check_tables,
        checker.check_steps,
        checker.check_streams,
        checker.check_executions,
        checker.check_artifacts,
        checker.check_metrics,
        checker.check_contents,
        checker.check_quarantine,
    ):
        checker.run_check(check)
    return checker.report


class _Checker:
    def __init__(self, store: Store) -> None:
        self.store, self.catalog, self.report = store, store.catalog, VerifyReport()

    def run_check(self, check: Callable[[], None]) -> None:
        try:
            check()
        except (ArtisanError, OSError, ValueError) as error:
            if str(error) not in self.report.problems:
                self.report.problems.append(str(error))

    def _report_violations(self, violations: Iterable[object], description: str) -> None:
        if examples := list(violations):
            self.report.problems.append(
                f"{description} ({len(examples):,}): {format_names(examples, limit=3)}"
            )

    def _find_unknown_ids(self, ids: pl.Series) -> pl.Series:
        """Return the ids that are neither stored nor discarded intermediates."""
        ids = ids.unique()
        for table in ("artifacts", "discarded"):
            ids = ids.filter(
                ~ids.is_in(
                    self.catalog.find_rows(table, "artifact_id", ids)["artifact_id"].implode()
                )
            )
        return ids

    def check_tables(self) -> None:
        for name in self.store.tables:
            self.run_check(lambda: self._check_table(name))  # noqa: B023

    def _check_table(self, name: str) -> None:
        table = self.store.tables[name]
        self.report.rows[name] = sum(
            table.read(lambda rows: rows, [file]).height for file in table.list_files()
        )
        if columns := _UNIQUE_COLUMNS.get(name):
            keys = table.read(lambda rows: rows.select(columns))
            self._report_violations(
                keys.filter(keys.is_duplicated())[columns[0]].unique(), f"Repeated rows in {name}"
            )

    @cached_property
    def _stream_sizes(self) -> dict[str, int]:
        return dict(
            self.catalog.read("streams", lambda rows: rows.group_by("stream_id").len()).rows()
        )

    def check_steps(self) -> None:
        steps = self.store.history.select_steps(pl.lit(True))
        broken = [
            f"{step.run_id}/{step.step_key}"
            for step in steps
            for stream in (*step.wired, *step.implicit_inputs, *step.outputs.values())
            if self._stream_sizes.get(stream.stream_id, 0) != stream.count
        ]
        self._report_violations(
            dict.fromkeys(broken), "Steps whose streams are missing or truncated"
        )
        known = {"", *(step.step_id for step in steps)}
        orphans = [
            step.step_id for step in steps if any(s.step_id not in known for s in step.wired)
        ]
        self._report_violations(orphans, "Steps that read from a step which is not recorded")
        # Content may be evicted, recomputed and then lost, so only a later eviction explains a loss.
        latest = {
            stream.stream_id: (stream, step.finished_at)
            for step in retention.find_kept_steps(self.store)
            for stream in step.outputs.values()
            if stream.fate == Persistence.STORED and stream.artifact_type != ArtifactTypes.FILE_REF
        }
        for stream, created_at in latest.values():
            self._report_violations(
                self._find_lost_artifacts(
                    self.catalog.read_stream(stream), pl.col("evicted_at") > created_at
                )["name"],
                f"Outputs of the latest run of {stream.step_name!r} that cannot be read",
            )

    def _find_lost_artifacts(self, ids: pl.Series, is_explained: pl.Expr) -> pl.DataFrame:
        """Describe the artifacts with missing content, unless an eviction matches `is_explained`."""
        columns = ("name", "artifact_type", "content_hash", "size_bytes")
        missing = self.catalog.describe_artifacts(self.catalog.check_availability(ids)[0], *columns)
        missing = missing.filter(pl.col("artifact_type") != ArtifactTypes.FILE_REF)
        evicted = self.catalog.find_rows(
            "evicted", "content_hash", missing["content_hash"], "evicted_at"
        )
        return missing.filter(
            ~match_values("content_hash", evicted.filter(is_explained)["content_hash"])
        )

    def check_streams(self) -> None:
        rows = self.catalog.read("streams", lambda rows: rows)
        ordered = rows.sort("position").group_by("stream_id")
        mismatched = [
            stream
            for (stream,), members in ordered
            if frames.compute_stream_id(members["artifact_id"]) != stream
        ]
        self._report_violations(mismatched, "Streams that do not match their hash")
        self._report_violations(
            self._find_unknown_ids(rows["artifact_id"]), "Members of streams that are missing"
        )

    def check_executions(self) -> None:
        outputs = self.catalog.read(
            "executions", lambda rows: rows.select("outputs").explode("outputs").drop_nulls()
        )
        self._report_violations(
            self._find_unknown_ids(outputs["outputs"]), "Cached outputs that are missing"
        )

    def check_artifacts(self) -> None:
        rows = self.catalog.read("artifacts", lambda rows: rows)
        mismatched = [
            row[0]
            for row in rows.select("artifact_id", *_HASHED_COLUMNS).iter_rows()
            if identity.compute_artifact_id(*row[1:]) != row[0]
        ]
        self._report_violations(mismatched, "Artifacts that do not match their id")
        edges = rows.select("aggregate", parent_id="parents").explode("parent_id").drop_nulls()
        while edges.height:  # Continue through the discarded intermediates.
            streams = edges.filter("aggregate")["parent_id"].unique().to_list()
            self._report_violations(
                set(streams)
                - set(self.catalog.filter_stored_streams(streams))
                - {identity.compute_stream_id([])},
                "Aggregated streams that are missing",
            )
            parents = edges.filter(
                ~pl.col("aggregate") & ~match_values("parent_id", rows["artifact_id"])
            )["parent_id"]
            self._report_violations(self._find_unknown_ids(parents), "Parents that are missing")
            edges = self.catalog.read_parent_edges(parents.unique())

        stored = rows.filter(pl.col("artifact_type") != ArtifactTypes.FILE_REF)
        lost = self._find_lost_artifacts(stored["artifact_id"], pl.lit(True))
        self._report_violations(lost.filter(~IN_FILE)["name"], "Artifacts whose content is missing")
        self._report_violations(
            lost.filter(IN_FILE)["name"], "Artifacts whose file is missing or has the wrong size"
        )

    def check_metrics(self) -> None:
        is_metric = pl.col("artifact_type") == ArtifactTypes.METRIC
        ids = self.catalog.read(
            "artifacts", lambda rows: rows.filter(is_metric).select("artifact_id")
        )["artifact_id"]
        ids = ids.filter(~ids.is_in(self.catalog.check_availability(ids)[0].implode()))
        mismatched: list[str] = []
        for start in range(0, len(ids), 5 * _SLICE_SIZE):
            part = ids.slice(start, 5 * _SLICE_SIZE)
            expected, actual = (
                frames.build_metric_rows(list(self.catalog.iter_records(part))),
                self.catalog.read_metric_values(part),
            )
            signed = pl.concat([expected.with_columns(sign=1), actual.with_columns(sign=-1)])
            differing = (
                signed.group_by(expected.columns)
                .agg(pl.col("sign").sum())
                .filter(pl.col("sign") != 0)
            )
            mismatched += differing["artifact_id"].unique().to_list()
        self._report_violations(mismatched, "Metrics whose rows differ from their content")

    def check_contents(self) -> None:
        tables = [self.store.tables, *([self.store.held_tables] if self.store.has_held() else [])]
        mismatched = [
            digest
            for table in (layer["contents"] for layer in tables)
            for file in table.list_files()
            for digest, content in table.read(lambda rows: rows, [file]).iter_rows()
            if content is None or identity.content_hash(content) != digest
        ]
        self._report_violations(mismatched, "Contents that do not match their hash")
        blobs = [path for path in self.store.blobs if not path.suffix]
        self.report.rows["blobs"] = len(blobs)
        altered = [blob for blob in blobs if _is_altered(blob)]
        self._report_violations(altered, "Files that do not match their hash")

    def check_quarantine(self) -> None:
        directory = self.store.layout.quarantine
        self._report_violations(
            list_quarantine_reasons(directory),
            "Results that could not be committed. A rerun computes them again; delete "
            f"{directory} to clear this report",
        )


def _is_altered(blob: Path) -> bool:
    try:
        return identity.file_hash(blob) != blob.name
    except FileNotFoundError:  # `gc` has just evicted it.
        return False
