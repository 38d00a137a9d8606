"""Slurm's controller stores each job's environment, so it must not contain a model's API key."""

import pytest
from asking_operator import build_ask_recipe, write_corpus
from fake_models import KEY, find_files_with_key

from artisan_dagster import RowTable

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize("key_is_in_a_file", [False, True])
def test_the_key_reaches_no_job(
    key_is_in_a_file, cluster, shim, model_server, new_pipeline, tmp_path, tmp_path_factory
):
    submitted = tmp_path / "submitted"
    shim("sbatch", f'{{ echo "JOB $*"; env; }} >> {submitted}; exec $REAL "$@"')
    key_file = tmp_path_factory.mktemp("secrets") / "key"
    key_file.write_text(KEY)
    endpoint = model_server.endpoint(api_key_file=key_file if key_is_in_a_file else None)
    pipeline = new_pipeline(
        backend="slurm", endpoints={"generation": endpoint}, preserve_staging=True
    )

    result = pipeline.run(build_ask_recipe(), inputs=[write_corpus(tmp_path, ["a"])])

    assert RowTable.of(result).to_polars()["reply"].to_list() == ["a #1"]
    jobs = [line for line in submitted.read_text().splitlines() if line.startswith("JOB ")]
    assert jobs and any("recipe.ask" in job for job in jobs) == key_is_in_a_file
    assert not find_files_with_key(tmp_path)
