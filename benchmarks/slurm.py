"""Times one step of many small items, locally and on Slurm: `python -m benchmarks.slurm`.

Start the test cluster with scripts/setup-slurm.sh, and source the `env` file that it names.
"""

import argparse
import os
import time
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from artisan_dagster import PipelineManager
from artisan_dagster.examples import DataGenerator, DataTransformer


def time_step(count: int, directory: str | None, backend: str, slurm: Any) -> float:
    """Time the step on a new store. Generating its inputs has already started the local workers."""
    with (
        TemporaryDirectory(dir=directory) as root,
        PipelineManager.create("bench", root, slurm=slurm) as pipeline,
    ):
        data = pipeline.run(DataGenerator, params={"count": count, "seed": 1}).output("datasets")
        start_time = time.perf_counter()
        result = pipeline.run(DataTransformer, {"dataset": data}, {"seed": 1}, backend=backend)
        elapsed = time.perf_counter() - start_time
        if not result.success or result.executed_count != count:
            raise SystemExit(f"{backend}: {result.summary()}. {result.metadata.get('error', '')}")
        return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--items", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="a directory on the shared filesystem, for the stores")
    arguments = parser.parse_args()
    variants: dict[str, tuple[str, Any]] = {"local": ("local", None), "slurm": ("slurm", None)}
    if "SLURM_SSH_HOST" in os.environ:
        from dagster_slurm import SlurmQueueConfig, SlurmResource, SSHConnectionResource

        resource = SlurmResource(ssh=SSHConnectionResource.from_env(), queue=SlurmQueueConfig())
        variants["slurm over SSH"] = ("slurm", resource)
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(arguments.repeats):
        for name, variant in variants.items():
            times[name].append(time_step(arguments.items, arguments.folder, *variant))
    for name, samples in times.items():
        overhead = median(samples) - median(times["local"])
        sample_range = f"{min(samples):.2f} to {max(samples):.2f}"
        print(f"{name:15} {median(samples):5.2f} s ({sample_range})  {overhead:+.2f} s")


if __name__ == "__main__":
    main()
