"""Reading content that no longer exists raises an error that names the cause."""

import pytest

from artisan_dagster import (
    ArtifactStore,
    ArtisanError,
    FileRefArtifact,
    IngestData,
    MissingFileError,
    delete_runs,
)


@pytest.mark.parametrize("size", [10, 2 << 20])
def test_deleted_content_names_gc_and_delete(new_pipeline, delta_root, tmp_path, size):
    (path := tmp_path / "a.bin").write_bytes(b"x" * size)
    with new_pipeline() as pipeline:
        result = pipeline.run(IngestData, [path])
        (artifact_id,) = result.artifacts("data").ids
    delete_runs(delta_root, [result.record.run_id], apply=True)
    artifact = ArtifactStore(delta_root).get_artifact(artifact_id)
    with pytest.raises(ArtisanError, match=r"`gc` evicted it, or `delete` .* ingested again"):
        artifact.read_content()


def test_a_missing_referenced_file_is_not_attributed_to_gc(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(b"x")
    reference = FileRefArtifact.draft(path).finalize()
    path.unlink()
    with pytest.raises(MissingFileError, match=r"was moved or deleted: .*a\.bin$"):
        reference.read_content()
