"""The pipeline that `check_install.py` runs in each clean environment, outside the checkout."""

import sys
from pathlib import Path

import artisan_dagster
from artisan_dagster import Filter, IngestData, PipelineManager, build_definitions
from artisan_dagster.examples import MetricCalculator


def screen_samples(pipeline: PipelineManager) -> None:
    files = pipeline.run(IngestData, inputs=["*.csv"]).output("data")
    pipeline.run(MetricCalculator, inputs={"dataset": files})
    criterion = {"metric": "distribution.max", "operator": "gt", "value": 2}
    pipeline.run(Filter, inputs={"passthrough": files}, params={"criteria": [criterion]})


assert Path(artisan_dagster.__file__).is_relative_to(sys.prefix), artisan_dagster.__file__
for name in artisan_dagster.__all__:
    getattr(artisan_dagster, name)  # Names load lazily, so this finds an undeclared dependency.
for score in range(5):
    Path(f"sample_{score}.csv").write_text(f"score\n{score}\n")

with PipelineManager.create(name="screen", delta_root="delta") as pipeline:
    screen_samples(pipeline)
kept = [sample.original_name for sample in pipeline[-1].artifacts("passthrough")]
assert kept == ["sample_3", "sample_4"], kept

job = build_definitions(screen_samples, delta_root="job").resolve_job_def("screen_samples")
run = job.execute_in_process({"loggers": {"console": {"config": {"log_level": "WARNING"}}}})
job_artifacts = run.asset_value(["screen_samples", "filter", "passthrough"]).artifacts
assert job_artifacts.ids == pipeline[-1].artifacts("passthrough").ids
print(f"The pipeline ran as a script and as a Dagster job, and kept {kept}.")
