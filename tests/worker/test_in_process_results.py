"""In-process results reach the store as values. Their result log is only for crash recovery."""

import enum

import pytest
from sample_operations import (
    Add,
    OverItems,
    draft_item,
    get_counts,
    get_names,
    read_number,
    read_numbers,
)

from artisan_dagster.worker import result_log


def test_the_result_log_is_written_but_not_decoded(new_pipeline, ingest, delta_root, monkeypatch):
    pipeline = new_pipeline(preserve_staging=True)
    data = ingest(pipeline)
    with monkeypatch.context() as patch:
        patch.setattr(result_log, "_decode", lambda body: pytest.fail("A result was decoded."))
        result = pipeline.run(Add, data, backend="in_process")
    assert get_counts(result) == (3, 0, 0)
    logs = delta_root.glob(f"staging/*/*{result_log.SUFFIX}")
    logged = [unit.records[0].artifact_id for log in logs for unit in result_log.read_results(log)]
    assert sorted(logged) == sorted(result.artifacts("data").ids)


class Label(enum.StrEnum):
    OUTPUT = "output"


class ReusesBuffer(OverItems):
    name = "reuses_buffer"
    _buffer: bytearray = bytearray()

    def create_drafts(self, items):
        draft = draft_item("unnamed", read_number(items[0]))
        self._buffer[:] = draft.content
        draft.content, draft.original_name = self._buffer, Label.OUTPUT
        return [draft]


def test_a_later_unit_cannot_modify_an_earlier_result(pipeline, ingest):
    result = pipeline.run(ReusesBuffer, ingest(pipeline), backend="in_process")
    assert (read_numbers(result), get_names(result)) == ([1, 2, 3], ["output"] * 3)
