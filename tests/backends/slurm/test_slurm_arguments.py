"""The arguments of sbatch and srun. These tests need no Slurm."""

import pytest

from artisan_dagster import ResourceConfig, SlurmConfig
from artisan_dagster.backends.slurm.resource_request import ResourceRequest


def build_arguments(extra, prefixes, gpus=2):
    options, resources = SlurmConfig().resolve_request(ResourceConfig(gpus=gpus, extra=extra))
    arguments = ResourceRequest.from_resources(resources).build_arguments(resources, options)
    return sorted(argument for argument in arguments if argument.startswith(prefixes))


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({}, ["--gres=gpu:2"]),
        ({"gres": "lscratch:100"}, ["--gres=lscratch:100,gpu:2"]),
        ({"gres": "gpu_mem:8G"}, ["--gres=gpu_mem:8G,gpu:2"]),
        ({"gres_flags": "enforce-binding"}, ["--gres-flags=enforce-binding", "--gres=gpu:2"]),
        ({"gres": False, "gpus-per-node": False}, ["--gres=gpu:2"]),
        ({"gres": "none"}, ["--gres=gpu:2"]),
        ({"gres": "lscratch:1,gpu:a100:1"}, ["--gres=lscratch:1,gpu:a100:1"]),
        ({"gres": "shard:1"}, ["--gres=shard:1"]),
        ({"gpus-per-task": 1}, ["--gpus-per-task=1"]),
        ({"tres-per-task": "gres/gpu=1"}, []),
    ],
)
def test_gpus_are_requested_unless_an_option_requests_them(extra, expected):
    assert build_arguments(extra, ("--gres", "--gpus")) == expected


def test_gres_is_unchanged_without_gpus():
    assert build_arguments({"gres": "lscratch:1"}, "--gres", gpus=0) == ["--gres=lscratch:1"]


@pytest.mark.parametrize(
    ("extra", "prefix", "expected"),
    [
        ({"mem-per-cpu": "1G"}, "--mem", ["--mem-per-cpu=1G"]),
        ({"mem-per-cpu": False}, "--mem", ["--mem=4096M"]),
        ({"mem-bind": "local"}, "--mem", ["--mem-bind=local", "--mem=4096M"]),
        ({"cpus-per-gpu": 4}, "--cpus", ["--cpus-per-gpu=4"]),
        ({"tres-per-task": "cpu=4"}, "--cpus", []),
        ({"time-min": 5}, "--time", ["--time-min=5", "--time=60"]),
    ],
)
def test_only_an_option_for_the_same_resource_replaces_a_field(extra, prefix, expected):
    assert build_arguments(extra, prefix) == expected
