"""Runs the weather example as a Dagster job and prints its result. `make demo` calls this.

The run is recorded in the instance at DAGSTER_HOME, and the store is `runs/delta`.
"""

import dagster as dg
import polars as pl

from artisan_dagster import build_definitions
from operators.weather import wettest_months

OUTPUTS = {"ingest": "data", "summarise": "summary", "keep": "passthrough", "rank": "table"}
QUIET_RUN_CONFIG = {"loggers": {"console": {"config": {"log_level": "WARNING"}}}}


def main() -> None:
    definitions = build_definitions(wettest_months, delta_root="runs/delta")
    job = definitions.resolve_job_def("wettest_months")
    with dg.DagsterInstance.get() as instance:
        run = job.execute_in_process(run_config=QUIET_RUN_CONFIG, instance=instance)
    steps = {step: run.asset_value([job.name, step, role]) for step, role in OUTPUTS.items()}

    print(f"Dagster job {job.name}, run {run.run_id}\n")
    for step, output in steps.items():
        print(f"  {step:<10} {output.result.summary()}")
    print("\nSeattle's wettest months from 2012 to 2015 (data from NOAA):\n")
    with pl.Config(
        tbl_formatting="MARKDOWN",
        tbl_rows=-1,
        tbl_hide_column_data_types=True,
        tbl_hide_dataframe_shape=True,
    ):
        print(pl.read_csv(steps["rank"].artifacts[0].content))
    print("\nRun it again to see the cache, or see the run with `make ui`.")


if __name__ == "__main__":
    main()
