"""Generated, materialized and exported filenames fit in 255 bytes."""

from pathlib import Path

import pytest
from sample_operations import draft_item

from artisan_dagster import DataArtifact, export_files, operation


@operation
def concat_files(left: Path, right: Path) -> str:
    return left.read_text() + right.read_text()


@operation
def measure(data: Path) -> dict:
    data.with_name(f"{data.name}.bak").touch()
    return {"length": len(data.read_text())}


@pytest.mark.parametrize("padding", ["x" * 100, "漢" * 35])
def test_generated_names_fit_and_stay_distinct(pipeline, ingest, padding):
    roles = {
        role: ingest(pipeline, **{f"{padding}{role}_{index}_{padding}": 1 for index in range(2)})
        for role in ("left", "right")
    }
    result = pipeline.run(concat_files, roles)
    for role, extension in [("data", ".csv"), *[("metrics", "_metrics.json")] * 3]:
        filenames = {artifact.filename for artifact in result.artifacts(role)}
        assert len(filenames) == 2
        assert all(len(name.encode()) <= 255 and name.endswith(extension) for name in filenames)
        result = pipeline.run(measure, result.output(role))


def test_a_suffix_does_not_push_a_name_over_the_limit(pipeline, ingest):
    (metric,) = pipeline.run(measure, ingest(pipeline, **{"x" * 247: 1})).artifacts("metrics")
    assert len(metric.filename) <= 255 and metric.filename.endswith("x_metrics.json")


def test_long_draft_names_are_materialized_and_exported(pipeline, delta_root, tmp_path):
    @operation
    def generate() -> list[DataArtifact]:
        stems = ["y" * 251, "y" * 251, *(f"{'é' * 200}{index}{'é' * 200}" for index in range(2))]
        return [draft_item(stem, index) for index, stem in enumerate(stems)]

    @operation
    def read(data: Path) -> dict:
        return {"text": data.read_text(), "suffix": data.suffix}

    metrics = pipeline.run(read, pipeline.run(generate).output("data")).artifacts("metrics")
    texts = [f"v\n{index}\n" for index in range(4)]
    assert [metric.values for metric in metrics] == [{"text": t, "suffix": ".csv"} for t in texts]
    paths = export_files(delta_root, "generate", tmp_path / "export")
    assert [(path.read_text(), path.suffix) for path in paths] == [(t, ".csv") for t in texts]
    assert paths[0].stem == "y" * 251


def test_a_longer_format_extension_fits(tmp_path):
    path = draft_item("x" * 251, 1).materialize_to(tmp_path, format="parquet")
    assert (path.suffix, path.read_text()) == (".parquet", "v\n1\n")
