"""`export_metrics` on a store in which one metric has several values for a key."""

import json

import polars as pl
import pytest
from sample_operations import Score

from artisan_dagster import export_metrics


@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".tsv", "\t")])
def test_a_key_with_several_values_is_exported_as_json(
    new_pipeline, ingest, delta_root, tmp_path, suffix, separator
):
    with new_pipeline(backend="in_process") as pipeline:
        scores = pipeline.run(Score, ingest(pipeline, a=1, b=2, c=3))
    # Earlier releases stored two rows with the key "a.b" for {"a.b": 1, "a": {"b": 2}}.
    first_id, second_id, _ = scores.artifacts("metrics").ids
    values = pl.DataFrame(
        {"artifact_id": [first_id, first_id, second_id], "number": [1, 2.5, -3]}, strict=False
    )
    metrics_path = str(delta_root / "metrics")
    metrics = pl.read_delta(metrics_path)
    colliding = (
        metrics.drop("number").join(values, on="artifact_id").with_columns(key=pl.lit("a.b"))
    )
    colliding.select(metrics.columns).write_delta(metrics_path, mode="append")

    path = tmp_path / f"metrics{suffix}"
    assert export_metrics(delta_root, path) == 3
    exported = pl.read_csv(path, separator=separator)
    assert [text and json.loads(text) for text in exported["a.b"]] == [[1, 2.5], [-3], None]
    assert exported["v"].to_list() == [1, 2, 3]
