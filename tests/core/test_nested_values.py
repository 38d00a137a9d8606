"""A metric or metadata that cannot be stored fails its item, and the error names the key."""

import re
import threading
from pathlib import Path

import pytest

from artisan_dagster import DataArtifact, InputError, MetricArtifact, metadata_to_json, operation


@pytest.mark.parametrize(
    "encode",
    [
        lambda value: MetricArtifact.draft(value, "m"),
        lambda value: DataArtifact.draft(b"", "d", metadata=value).finalize(),
        metadata_to_json,
    ],
)
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({1: 2, "1": 3}, "the keys [1] and ['1'] have different types"),
        ({"fit": {"a": 1, None: 2}}, "the keys ['fit']['a'] and ['fit'][None]"),
        ({"fit": {(1, 2): 3}}, "the key ['fit'][(1, 2)] has type tuple"),
        ({"n": 1, "fit": {"tags": {"a"}}}, "at ['fit']['tags'], a value of type set"),
        ({"runs": [1, {"guard": threading.Lock()}]}, "at ['runs'][1]['guard'], a value of type"),
        ({"huge": 10**5000}, "at ['huge'], "),
    ],
    ids=["int and str", "null key", "tuple key", "set", "lock", "huge int"],
)
def test_an_encoding_error_names_the_key_path(encode, value, expected):
    with pytest.raises(InputError, match=re.escape(f"cannot be stored as JSON: {expected}")):
        encode(value)


def test_colliding_dotted_keys_fail_only_their_item(pipeline, ingest):
    @operation
    def measure(data: Path) -> dict:
        return {
            "a": {"a.b": 1, "a": {"b": 2}},
            "b": {"x": {"a": {"b.c": 1}, "a.b": {"c": {}}}},
            "c": {"a.b": 1, "a": {"c": 2}, "rows": [{"a.b": 1, "a": {"b": 2}}]},
        }[data.stem]

    result = pipeline.run(measure, ingest(pipeline), backend="in_process")
    errors = {failure.item: failure.error for failure in result.failures}
    assert "'a.b' twice" in errors["a"] and "['a']['b'] and ['a.b']" in errors["a"]
    assert "'x.a.b.c' twice" in errors["b"]
    assert [metric.values["a"] for metric in result.artifacts("metrics")] == [{"c": 2}]
