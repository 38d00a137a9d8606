"""Result logs: their retention in staging, and reading truncated ones."""

import pytest
from sample_operations import Add, get_counts

from artisan_dagster import DataArtifact
from artisan_dagster.core.records import UnitResult
from artisan_dagster.worker.result_log import append_result, read_results


@pytest.mark.parametrize("preserve", [False, True])
def test_result_logs_are_kept_only_with_preserve_staging(
    new_pipeline, ingest, delta_root, preserve
):
    pipeline = new_pipeline(preserve_staging=preserve)
    pipeline.run(Add, inputs=ingest(pipeline))
    pipeline.finalize()

    again = new_pipeline()
    assert get_counts(again.run(Add, inputs=ingest(again))) == (0, 3, 0)
    results = [
        r for log_file in delta_root.glob("staging/*/*.pack") for r in read_results(log_file)
    ]
    assert sorted(r.records[0].name for r in results) == (["a", "b", "c"] if preserve else [])


def test_a_multi_frame_result_is_read_atomically(tmp_path):
    records = [DataArtifact.draft(b"x", f"n{i}.txt").to_record() for i in range(25_000)]
    small = UnitResult(0, "k0", "recipe", "step", ["data"], records[:1], [])
    large = UnitResult(1, "k1", "recipe", "step", ["data"] * len(records), records, [])
    path = tmp_path / "chunk.pack"
    with open(path, "wb") as log_file:
        append_result(log_file, small)
        append_result(log_file, large)
    assert read_results(path) == [small, large]

    content = path.read_bytes()
    for size in (len(content) - 1, len(content) * 3 // 4, len(content) // 2, 400):
        path.write_bytes(content[:size])
        assert read_results(path) == [small]
